"""The checks of first and second derivatives, without vmap."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from vmap_conformance.checks import forms, steps
from vmap_conformance.checks.batched import precision_of
from vmap_conformance.checks.case import Case, Check, Promise, Setting, Step, Trial
from vmap_conformance.ops.pool import Pool
from vmap_conformance.ops.sample import Sample, as_real
from vmap_conformance.ops.seeding import generator_from

MAX_WHOLE = 10  # a Jacobian with more rows or columns is checked by projections
_DIRECTIONS = 2
_PROJECTIONS = 2


class Vectors:
    """Random tangents and cotangents, the same whenever the case is."""

    def __init__(self, case: Case, seed: int) -> None:
        self._generator = generator_from(seed, case.sample.op.name, case.sample.label, case.wrt)
        self._device = case.sample.op.device

    def draw(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.rand(tuple(shape), generator=self._generator, dtype=wide)
        return (2 * values - 0.75).to(self._device, dtype)


def can_be_whole(sample: Sample, wrt: Sequence[int]) -> bool:
    """Modes agree on a Jacobian's dtype, and all accept it, only if it is real and not empty."""
    tensors = [*(sample.tensors[i] for i in wrt), *sample.eager.outputs]
    is_plain = all(t.numel() and t.dtype is tensors[0].dtype for t in tensors)
    return is_plain and not tensors[0].is_complex()


def argument_choices(sample: Sample, index: int, thorough: bool) -> list[tuple[int, ...]]:
    """All at once and, in turn, one alone: formulas treat a missing tangent apart."""
    alone = [(i,) for i in sample.wrt] if len(sample.wrt) > 1 else []
    if alone and not thorough and index > 0:
        alone = [alone[index // 2 % len(alone)]] if index % 2 else []
    return [sample.wrt, *alone[:6]]


def cases(pool: Pool, order: int) -> Iterator[Case]:
    own, made = pool.differentiable
    if order == 2 and not pool.thorough:
        special = [sample for sample in made if sample.derivation == "values"]
        own, made = own[:12], special + pool.some([s for s in made if s not in special], 3)
    for index, sample in enumerate([*own, *made]):
        for wrt in argument_choices(sample, index, pool.thorough):
            columns = sum(sample.tensors[i].numel() for i in wrt)
            rows = sum(output.numel() for output in sample.eager.outputs)
            is_whole = order == 1 and max(rows, columns) <= MAX_WHOLE and can_be_whole(sample, wrt)
            yield Case(sample, wrt=wrt, projected=not is_whole)


def _problem(
    case: Case, vectors: Vectors, scalar: bool
) -> tuple[list[Step], list[Tensor], tuple[int, ...]]:
    """The function to differentiate: its steps, its inputs, and which of them vary."""
    sample = case.sample
    layers, inputs, argnums = steps.around_op(case), list(sample.tensors), case.wrt
    if pairs := [i for i, tensor in enumerate(inputs) if tensor.is_complex()]:
        layers.insert(0, Step.shared(forms.from_real_pairs, positions=pairs))
        inputs = [as_real(tensor) for tensor in inputs]
    # Projections are in float64 where there is one, so that they add no error of their own.
    widest = torch.float32 if sample.op.device.startswith("mps") else torch.float64
    if case.projected:
        directions = {i: vectors.draw((*inputs[i].shape, _DIRECTIONS), widest) for i in case.wrt}
        layers.insert(0, Step.shared(forms.along, directions=directions))
        argnums = (len(inputs),)
        inputs.append(torch.zeros(_DIRECTIONS, dtype=widest, device=sample.op.device))
    if case.projected or scalar:
        if not sample.has_finite_outputs:
            layers.insert(0, Step.shared(forms.finite_part))
        rows = () if scalar else (_PROJECTIONS,)
        columns = sum(output.numel() for output in sample.eager.outputs)
        layers.insert(0, Step.shared(forms.onto, weights=vectors.draw((*rows, columns), widest)))
    return layers, inputs, argnums


def build(names: Sequence[str | None], case: Case, setting: Setting) -> Trial:
    """The trial for a stack of the API's transforms, named outermost first."""
    vectors = Vectors(case, setting.seed)
    kind = names[0] if names[0] in ("grad", "jvp") else len(names)
    layers, inputs, argnums = _problem(case, vectors, scalar=kind == "grad")
    if kind == "jvp":
        inputs += [vectors.draw(inputs[i].shape, inputs[i].dtype) for i in argnums]
        outer = [steps.jvp(setting.api, argnums, forms.reverse_jvp)]
    else:
        outer = [_jacobian(name, argnums, case, setting) for name in names]
    return Trial(
        case,
        outer + layers,
        inputs,
        precision_of(case),
        Promise.DERIVATIVE,
        order=len(names),
        uses_forward_mode=not {"jvp", "jacfwd", "hessian"}.isdisjoint(names),
        shared_as=(kind, case) if isinstance(kind, int) else None,
    )


def _jacobian(name: str | None, argnums: tuple[int, ...], case: Case, setting: Setting) -> Step:
    options = {"randomness": "same"} if name == "jacfwd" and case.sample.eager.draws else {}
    return steps.jacobian(getattr(setting.api, name) if name else None, argnums, **options)


def derivative_check(*names: str | None) -> Check:
    return Check(partial(cases, order=len(names)), partial(build, names))
