"""Chooses the cases of the stacks that hold a derivative. A higher order gets fewer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.layout_choice import place, spread, subsets
from vmap_conformance.checks.stack import JACOBIANS, Stack
from vmap_conformance.checks.vmap_cases import ODD_FORMS, for_deeper_stacks, of_one_dtype
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.mutations.table import Tier, is_degenerate
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.selection import path_of

MAX_WHOLE = 10  # a Jacobian with more rows or columns is checked by projections
MAX_WHOLE_EXAMPLE = 48  # for a user's own example, since a projection dilutes one wrong entry
_MODIFIERS = (*kinds.SIZES[:3], kinds.reversed_in_memory)


def differentiated(pool: Pool, stack: Stack) -> Iterator[Case]:
    """The cases of a stack of derivatives without vmap."""
    order, effort = len(stack.modes), pool.effort
    samples, corners = _samples_for(pool, stack)
    for index, sample in enumerate([*samples, *corners]):
        # With mixed dtypes, the dtype of the tangent depends on which operands have one.
        is_mixed = sample.derivation == Change.DTYPE and (sample in corners or sample.is_zero_dim)
        choices = _argument_choices(sample, 0 if is_mixed or effort.exhaustive else index)
        for wrt in choices if order < 3 else choices[: effort.limit(2)]:
            is_example = Trait.USERS_OWN in pool.op.traits and not sample.derivation
            limit = MAX_WHOLE_EXAMPLE if is_example and not effort.is_rationed else MAX_WHOLE
            is_whole = order == 1 and is_small(sample, wrt, limit)
            yield Case(sample, wrt=wrt, projected=not is_whole)


def _samples_for(pool: Pool, stack: Stack) -> tuple[list[Sample], list[Sample]]:
    """The op's own samples with the common mutants, and then the corner cases."""
    own, mutants = pool.differentiable, pool.mutants(Tier.COMMON, differentiable=True)
    order, corners = len(stack.modes), pool.mutants(Tier.CORNER, differentiable=True)
    if stack.names in (("grad",), ("jvp",)):  # jacrev and jacfwd would run the same formulas
        return own + mutants, corners + pool.mutants(Tier.RARE, differentiable=True)
    if order == 1 or pool.effort.exhaustive:
        return own + mutants, corners
    if order > 2:
        return own[:2], []
    far = [sample for sample in corners if sample.derivation == Change.FAR]
    corners = far + pool.select([s for s in for_deeper_stacks(corners) if s not in far], 1)
    if not JACOBIANS.issuperset(stack.names):
        return own[:4], corners
    # The stacks of two Jacobians share their references, so they can afford more samples.
    special = [s for s in mutants if s.derivation == Change.VALUES or is_degenerate(s)]
    others = pool.select([sample for sample in mutants if sample not in special], 3)
    return own[:12] + special + others, corners


def _argument_choices(sample: Sample, index: int) -> list[tuple[int, ...]]:
    """Which tensors to differentiate by. Formulas have separate code for a missing tangent.

    Always all of them. Sample 0 also takes each alone, and every other later sample takes one.
    """
    alone = [(i,) for i in sample.wrt] if len(sample.wrt) > 1 else []
    if alone and index > 0:
        alone = [alone[index // 2 % len(alone)]] if index % 2 else []
    return [sample.wrt, *alone[:6]]


def batched_and_differentiated(pool: Pool) -> Iterator[Case]:
    """vmap with a derivative. Every fourth case differentiates by one tensor alone."""
    own, mutants = pool.differentiable, pool.mutants(Tier.COMMON, differentiable=True)
    samples = own[: pool.effort.limit(20)] + pool.select(mutants, 6)
    pairs = spread(samples, _MODIFIERS, per_sample=1, effort=pool.effort)
    for index, (sample, layout) in enumerate(pairs):
        one_alone = index % 4 == 3
        wrt = (sample.wrt[index // 4 % len(sample.wrt)],) if one_alone else sample.wrt
        yield Case(sample, (layout,), wrt)
    for sample in pool.select(of_one_dtype(pool.mutants(Tier.CORNER, differentiable=True)), 2):
        yield Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt)


def in_odd_forms(pool: Pool) -> Iterator[Case]:
    """The cases that `spread` may miss: a batch dim in the middle, and each odd shape or dim."""
    own, mutants = pool.differentiable, pool.mutants(Tier.COMMON, differentiable=True)
    by_path = {path_of(sample): sample for sample in reversed(own[:12])}
    for sample in [s for s in own if s in own[:2] or s in by_path.values()][:4]:
        yield Case(sample, (place(sample, subsets(sample)[0], kinds.middle),), sample.wrt)
    for sample in (s for s in mutants if s.derivation in ODD_FORMS or s.is_zero_dim):
        # Broadcasting goes wrong where a shared operand meets a batched one of another rank.
        for subset in subsets(sample)[: 2 if sample.derivation == Change.RANK else 1]:
            layout = place(sample, subset, kinds.rising)
            if sample.derivation == Change.RANK:
                layout = kinds.as_many_lanes_as_rows(sample, layout) or layout
            yield Case(sample, (layout,), sample.wrt)
        if sample.derivation == Change.DTYPE and len(sample.wrt) > 1:
            yield Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt[:1])


def in_place_cases(pool: Pool) -> Iterator[Case]:
    """`vmap_jvp` of the in-place op: all batched, the tangent shared, and the primal shared."""
    if not pool.op.inplace:
        return
    own = pool.differentiable
    variants = (replace(s, kept_outputs=None).variant("in place", pool.op.inplace) for s in own)
    usable = (s for s in map(for_derivatives, variants) if s and not s.eager.grows)
    for sample in islice(usable, pool.effort.limit(3)):
        case = Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt)
        yield case
        yield replace(case, shared_vectors=True)
        yield replace(case, layouts=(place(sample, ()),))


def is_small(sample: Sample, wrt: Sequence[int], limit: int = MAX_WHOLE) -> bool:
    """Whether its Jacobian is compared entry by entry."""
    columns = sum(sample.tensors[i].numel() for i in wrt)
    rows = sum(output.numel() for output in sample.eager.outputs)
    return max(rows, columns) <= limit and can_be_whole(sample, wrt)


def can_be_whole(sample: Sample, wrt: Sequence[int]) -> bool:
    """Whether jacrev and jacfwd agree on the whole Jacobian: real, of one dtype, not empty."""
    tensors = [*(sample.tensors[i] for i in wrt), *sample.eager.outputs]
    is_plain = all(t.numel() and t.dtype is tensors[0].dtype for t in tensors)
    return is_plain and not tensors[0].is_complex()
