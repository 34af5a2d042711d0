"""Everything that a trial's answer can be held against, each computed only when asked for."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.judge.answer import Answer, ask_reference
from vmap_conformance.judge.compare import are_equal, entries
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.judge.nearby import nearby
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.seeding import preserved_torch_rng
from vmap_conformance.ops.tensors import (
    copy_with_storage,
    in_double,
    in_precision,
    is_inexact,
    largest,
)
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.steps import Form
from vmap_conformance.transforms.stopped import holding_constants

Loops = dict[Hashable, Answer]  # the plain references of one sample, by `Trial.loop_key`

_MAX_NUDGE_PAIRS = 64
_MAX_ROWS = 150


class References:
    def __init__(self, trial: Trial, loops: Loops | None = None) -> None:
        self._trial = trial
        self._loops = {} if loops is None or trial.loop_key is None else loops
        self._nudged: list[Tensor | None] = []

    @cached_property
    def plain(self) -> Answer:
        """The loop over contiguous lanes, and plain autograd."""
        key = self._trial.loop_key
        if key not in self._loops:
            self._loops[key] = ask_reference(self._trial)
        return self._loops[key]

    @cached_property
    def strided(self) -> Answer:
        """The same, with each lane left where it lies in the batch."""
        layers = [
            partial(form, copy=False) if form.func is forms.loop else form
            for form in self._trial.reference_forms()
        ]
        return ask_reference(self._trial, layers, [*map(copy_with_storage, self._trial.inputs)])

    @cached_property
    def by_reverse_mode(self) -> Answer:
        """The same, with each tangent of plain forward mode taken by reverse mode."""
        # Two backward passes are cheaper than one for each output, but rest on a further formula.
        rows = sum(output.numel() for output in self._trial.case.sample.eager.outputs)
        layers = [
            partial(
                form, jvp=forms.reverse_jvp if rows <= _MAX_ROWS else torch.autograd.functional.jvp
            )
            if form.keywords.get("jvp") is forms.forward_ad_jvp
            else form
            for form in self._trial.reference_forms()
        ]
        return ask_reference(self._trial, layers)

    @cached_property
    def by_forward_mode(self) -> Answer:
        """The same, with one derivative taken by plain forward mode."""

        def forward(form: Form) -> Form:
            if form.func is forms.autograd_jacobian:
                return partial(forms.forward_ad_jacobian, **form.keywords)
            return partial(form, jvp=forms.forward_ad_jvp) if "jvp" in form.keywords else form

        return ask_reference(self._trial, [*map(forward, self._trial.reference_forms())])

    @cached_property
    def on_zeros(self) -> Answer:
        return ask_reference(self._trial, inputs=[*map(torch.zeros_like, self._trial.inputs)])

    @cached_property
    def has_narrow_inputs(self) -> bool:
        return any(tensor is not in_double(tensor) for tensor in self._trial.inputs)

    @cached_property
    def inputs_in_other_precision(self) -> list[Tensor]:
        """In float64 or, if they are in that already, in float32."""
        inputs = self._trial.inputs
        if not any(map(is_inexact, inputs)) and self._trial.precision is not torch.float64:
            # The op promotes its integers to the default dtype.
            return [x if x.dtype is torch.bool else in_double(x.float()) for x in inputs]
        other = torch.float64 if self.has_narrow_inputs else torch.float32
        return [in_precision(tensor, other) for tensor in inputs]

    @cached_property
    def in_other_precision(self) -> Answer:
        return ask_reference(self._trial, inputs=self.inputs_in_other_precision)

    @cached_property
    def size_behind_outputs(self) -> float:
        """That of the op's outputs or, if they are what is left of larger numbers, of those.

        A loss near 0 is such a remainder. Its error in float32 tells how large the numbers were.
        """
        case = self._trial.case
        if not case.output_scale and case.wrt:
            return torch.inf
        with suppress(Exception):
            sample = case.sample
            other = torch.float64 if self.has_narrow_inputs else torch.float32
            again = sample.try_eagerly(tuple(in_precision(x, other) for x in sample.tensors))
            errors = [
                in_double(a) - in_double(b) for a, b in zip(sample.eager.outputs, again.outputs)
            ]
            if case.focus:
                errors = [each[mask] for each, mask in zip(errors, case.focus.outputs)]
            error = max(map(largest, errors))
            if error > case.output_scale / 2 and case.output_scale > 1e-30:  # else it underflows
                return torch.inf
            narrow = self._trial.precision if self.has_narrow_inputs else torch.float32
            return max(case.output_scale, error / torch.finfo(narrow).eps)
        return case.output_scale

    def nudged(self) -> Iterator[Tensor | None]:
        """The plain reference, as entries, for inputs that differ by a few roundings.

        Where these scatter, the point is ill-conditioned, a tie or a kink. None if the op raises.
        """
        yield from list(self._nudged)
        for inputs in self._nudges_to_come:
            answer = ask_reference(self._trial, inputs=inputs)
            self._nudged.append(answer.entries_like(entries(self.plain.value)))
            yield self._nudged[-1]

    @cached_property
    def _nudges_to_come(self) -> Iterator[list[Tensor]]:
        return self.nudged_inputs()

    def nudged_inputs(self) -> Iterator[list[Tensor]]:
        precision = self._trial.precision
        size = torch.finfo(precision).eps * (4 if precision.itemsize > 2 else 2)

        def reach(position: int, tensor: Tensor) -> Tensor:
            magnitude = tensor.abs().nan_to_num(0, 0, 0)
            if position in self._trial.case.wrt:
                return size * magnitude.where(magnitude != 0, 1)  # kinks lie at zero
            # A whole number is exact, and may be a label that the op tests for.
            return size * magnitude.where(magnitude != magnitude.round(), 0)

        return nearby(self._trial.inputs, reach, _MAX_NUDGE_PAIRS)

    @property
    def wants_differences(self) -> bool:
        has_own = Trait.OWN_DERIVATIVE in self._trial.case.sample.op.traits
        return self._trial.promise is Promise.DERIVATIVE and not has_own

    @cached_property
    def differences(self) -> FiniteDifferences | None:
        """None where they have no say, or the op raises beside its input."""
        if not self.wants_differences:
            return None
        if self.has_narrow_inputs and not self._is_the_same_in_double():
            return None
        return _if_computable(FiniteDifferences(self._trial))

    def _is_the_same_in_double(self) -> bool:
        """It is not if it overflows in its own dtype, or draws or chooses otherwise in float64."""
        case, sample = self._trial.case, self._trial.case.sample
        if sample.has_finite_outputs and not sample.eager.draws:
            return not _chooses_otherwise_in_double(
                sample, len(sample.lanes) if case.layouts else 1
            )
        with suppress(Exception), preserved_torch_rng():
            call = forms.seeded(sample.try_eagerly, sample.op.device, sample.op.generators)
            sides = (call(xs).outputs for xs in (sample.tensors, [*map(in_double, sample.tensors)]))
            narrow, wide = map(entries, sides)
            counts = entries(case.focus.outputs).bool() if case.focus else slice(None)
            if not sample.eager.draws:
                return torch.equal(narrow[counts].isfinite(), wide[counts].isfinite())
            slack = torch.finfo(self._trial.precision).eps ** 0.5 * largest(wide)
            return torch.allclose(narrow, wide, 0, slack, equal_nan=True)
        return True  # it holds weights in its own dtype, which finite differences will widen

    @cached_property
    def may_stop_gradients(self) -> bool:
        """Differences that hold constants are costly, so first see whether there are any."""
        case, sample = self._trial.case, self._trial.case.sample
        if Trait.MAY_STOP_GRADIENTS not in sample.op.traits:
            return False
        if self._trial.promise is not Promise.DERIVATIVE:
            return True  # there are no differences to spare
        with suppress(Exception), sample.uncompiled():
            for lane in sample.lanes if case.layouts else sample.lanes[:1]:
                moved = next(nearby(lane, lambda i, x: (i in case.wrt) * (0.01 + x.abs() / 8)))
                held = holding_constants(sample, {i: [lane[i]] for i in case.wrt})
                if sample.eager.draws or not are_equal(held(*moved), sample(*moved)):
                    return True
            return False
        return True

    @cached_property
    def differences_as_reverse_mode(self) -> FiniteDifferences | None:
        """With what `detach`, `no_grad` and `padding_idx` stop held still."""
        return self._holding(no_grad=True) if self.may_stop_gradients else self.differences

    @cached_property
    def differences_as_forward_mode(self) -> FiniteDifferences | None:
        """The same, but `no_grad` stops nothing."""
        return self._holding(no_grad=False) if self.may_stop_gradients else self.differences

    def _holding(self, no_grad: bool) -> FiniteDifferences | None:
        if self._trial.promise is not Promise.DERIVATIVE:
            return None
        case = self._trial.case
        lanes = case.sample.lanes if case.layouts else case.sample.lanes[:1]
        points = {i: [lane[i] for lane in lanes] for i in case.wrt}
        holding = partial(holding_constants, points=points, no_grad=no_grad)
        return _if_computable(FiniteDifferences(self._trial, [holding]))


def _if_computable(differences: FiniteDifferences) -> FiniteDifferences | None:
    return None if differences.answer.error else differences


@lru_cache(maxsize=2)  # a sample's cases come in a row
def _chooses_otherwise_in_double(sample: Sample, lanes: int) -> bool:
    """As `eigvals` may order its results, and `svd` sign its vectors."""
    with suppress(Exception), sample.uncompiled():
        for lane in sample.lanes[:lanes]:
            sides = (sample.try_eagerly(xs).outputs for xs in (lane, tuple(map(in_double, lane))))
            narrow, wide = map(entries, sides)
            # An output that is only what rounding left of the inputs has no digit to agree in.
            size = max(largest(wide), min(1.0, largest(entries(lane))))
            if largest(narrow - wide) > torch.finfo(sample.precision).eps ** 0.5 * size:
                return True
    return False
