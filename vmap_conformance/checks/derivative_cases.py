"""Chooses the cases of the stacks that hold a derivative. A higher order gets fewer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.layout_choice import place, spread, subsets
from vmap_conformance.checks.stack import JACOBIANS, Stack
from vmap_conformance.checks.vmap_cases import ODD_FORMS, of_one_dtype, of_other_form
from vmap_conformance.samples.derived import DEGENERATE, is_made_by
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.variety import path_of

MAX_WHOLE = 10  # a Jacobian with more rows or columns is checked by projections
_TWISTS = (*kinds.SIZES[:3], kinds.reversed_in_memory)


def differentiated(pool: Pool, stack: Stack) -> Iterator[Case]:
    own, made = pool.differentiable
    order, corners = len(stack.modes), pool.differentiable_corners
    if order > 1 and not pool.thorough:
        far = [sample for sample in corners if sample.derivation == "far"]
        rest = pool.some([s for s in of_other_form(corners) if s not in far], 1)
        corners = far + rest if order == 2 else []
        special = [s for s in made if s.derivation == "values" or is_made_by(s, DEGENERATE)]
        others = pool.some([sample for sample in made if sample not in special], 3)
        # The stacks of Jacobians share their references, and so can afford more samples.
        is_shared = order == 2 and JACOBIANS.issuperset(stack.names)
        own, made = (
            (own[:12], special + others) if is_shared else (own[: 4 if order == 2 else 2], [])
        )
    if stack.names in (("grad",), ("jvp",)):  # the Jacobians have the same formulas
        corners = corners + pool.differentiable_rarities
    for index, sample in enumerate([*own, *made, *corners]):
        choices = _argument_choices(sample, index, pool.thorough)
        # The dtype of a tangent depends on which operands have one.
        if sample.derivation == "dtype" and (sample in corners or sample.is_zero_dim):
            choices = _argument_choices(sample, 0, pool.thorough)
        for wrt in choices if order < 3 or pool.thorough else choices[:2]:
            columns = sum(sample.tensors[i].numel() for i in wrt)
            rows = sum(output.numel() for output in sample.eager.outputs)
            is_whole = order == 1 and max(rows, columns) <= MAX_WHOLE and can_be_whole(sample, wrt)
            yield Case(sample, wrt=wrt, projected=not is_whole)


def _argument_choices(sample: Sample, index: int, thorough: bool) -> list[tuple[int, ...]]:
    """All at once and, in turn, one alone: formulas treat a missing tangent apart."""
    alone = [(i,) for i in sample.wrt] if len(sample.wrt) > 1 else []
    if alone and not thorough and index > 0:
        alone = [alone[index // 2 % len(alone)]] if index % 2 else []
    return [sample.wrt, *alone[:6]]


def batched_and_differentiated(pool: Pool) -> Iterator[Case]:
    own, made = pool.differentiable
    samples = own + made if pool.thorough else own[:20] + pool.some(made, 6)
    pairs = spread(samples, _TWISTS, per_sample=1, thorough=pool.thorough)
    for index, (sample, layout) in enumerate(pairs):
        one_alone = index % 4 == 3
        wrt = (sample.wrt[index // 4 % len(sample.wrt)],) if one_alone else sample.wrt
        yield Case(sample, (layout,), wrt)
    for sample in pool.some(of_one_dtype(pool.differentiable_corners), 2):
        yield Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt)


def in_odd_forms(pool: Pool) -> Iterator[Case]:
    """What `spread` leaves to chance: each odd form with all batched, and the batch dim inside."""
    own, made = pool.differentiable
    by_path = {path_of(sample): sample for sample in reversed(own[:12])}
    for sample in [s for s in own if s in own[:2] or s in by_path.values()][:4]:
        yield Case(sample, (place(sample, subsets(sample)[0], kinds.middle),), sample.wrt)
    for sample in (s for s in made if s.derivation in ODD_FORMS or s.is_zero_dim):
        # Broadcasting goes wrong where a shared operand meets a batched one of another rank.
        for subset in subsets(sample)[: 2 if sample.derivation == "rank" else 1]:
            layout = place(sample, subset, kinds.rising)
            if sample.derivation == "rank":
                layout = kinds.as_many_lanes_as_rows(sample, layout) or layout
            yield Case(sample, (layout,), sample.wrt)
        if sample.derivation == "dtype" and len(sample.wrt) > 1:
            yield Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt[:1])


def in_place_cases(pool: Pool) -> Iterator[Case]:
    """For `vmap_jvp` of the in-place variant: with nothing shared, the tangent, and the primal."""
    if not pool.op.inplace:
        return
    own, _ = pool.differentiable
    variants = (replace(s, kept_outputs=None).variant("in place", pool.op.inplace) for s in own)
    usable = (s for s in map(for_derivatives, variants) if s and not s.eager.grows)
    for sample in islice(usable, None if pool.thorough else 3):
        case = Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt)
        yield case
        yield replace(case, shared_vectors=True)
        yield replace(case, layouts=(place(sample, ()),))


def can_be_whole(sample: Sample, wrt: Sequence[int]) -> bool:
    """Modes agree on a Jacobian's dtype, and all accept it, only if it is real and not empty."""
    tensors = [*(sample.tensors[i] for i in wrt), *sample.eager.outputs]
    is_plain = all(t.numel() and t.dtype is tensors[0].dtype for t in tensors)
    return is_plain and not tensors[0].is_complex()
