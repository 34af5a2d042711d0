"""Chooses the cases of a stack. A deeper or costlier stack gets fewer."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from vmap_conformance.batching import spread as kinds
from vmap_conformance.batching.layout import plain_layout
from vmap_conformance.batching.spread import place, spread, subsets
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.stack import JACOBIANS, Stack
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.focus import parts_of_inputs, smaller_outputs
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample

MAX_WHOLE = 10  # a Jacobian with more rows or columns is checked by projections
_TWISTS_UNDER_DERIVATIVES = (*kinds.SIZES[:3], kinds.reversed_in_memory)
_TRACERS = frozenset(["compile", "linearize"])  # these take a good part of a second for each case
_MAX_COSTLY_CASES = 6


def cases(stack: Stack, pool: Pool, projects_batches: bool = True) -> Iterator[Case]:
    """Without `projects_batches`, vmap meets a derivative on whole tensors only."""
    chosen = _by_shape_of_stack(stack, pool)
    if stack.modes and stack.levels and projects_batches:
        chosen = _also_projected(stack, chosen)
    if _TRACERS.intersection(stack.names):
        chosen = _without_randomness(chosen)
    is_costly = _TRACERS.intersection(stack.names) or (len(stack.modes) > 1 and stack.levels)
    if is_costly and not pool.thorough:
        chosen = _thinned(
            list(chosen), _MAX_COSTLY_CASES * (1 + (Trait.USERS_OWN in pool.op.traits))
        )
    if stack.levels and Trait.USERS_OWN in pool.op.traits:
        chosen = chain(_plain_calls(stack, pool, projects_batches), chosen)
    chosen = _with_finer_outputs(chosen)
    return _with_smaller_outputs(chosen) if stack.modes else chosen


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


def closer_looks(case: Case) -> Iterator[Case]:
    """The case again on parts of its input, for when one entry has spoiled the whole."""
    if case.wrt and not (case.layouts or case.focus or case.sample.derivation):
        for focus in parts_of_inputs(case.sample, case.wrt):
            yield replace(case, projected=True, focus=focus)


def can_be_whole(sample: Sample, wrt: Sequence[int]) -> bool:
    """Modes agree on a Jacobian's dtype, and all accept it, only if it is real and not empty."""
    tensors = [*(sample.tensors[i] for i in wrt), *sample.eager.outputs]
    is_plain = all(t.numel() and t.dtype is tensors[0].dtype for t in tensors)
    return is_plain and not tensors[0].is_complex()


def _by_shape_of_stack(stack: Stack, pool: Pool) -> Iterator[Case]:
    match bool(stack.modes), stack.levels:
        case False, 0:
            return map(Case, pool.some(pool.own, 20) + pool.some(pool.derived, 10))
        case False, 1:
            return _batched(pool)
        case False, _:
            return _deepened(_nested(pool), stack.levels)
        case True, 0:
            return _differentiated(pool, stack)
        case _:
            batched = _deepened(_batched_and_differentiated(pool), stack.levels)
            return _with_shared_vectors(batched) if _takes_vectors_per_lane(stack) else batched


def _batched(pool: Pool) -> Iterator[Case]:
    variants = [
        sample.variant(name, fn)
        for name, fn in pool.op.variants.items()
        for sample in pool.some(pool.own, 2)
    ]
    variants = [sample for sample in variants if not sample.eager.fails]
    for sample, layout in spread([*pool.own, *pool.derived, *variants], thorough=pool.thorough):
        yield Case(sample, (layout,))
    for sample in _of_one_dtype(pool.corners):
        for subset in subsets(sample)[: None if pool.thorough else 3]:
            yield Case(sample, (place(sample, subset),))


def _nested(pool: Pool) -> Iterator[Case]:
    rng = random.Random(pool.op.name)
    samples = pool.some(pool.own, 10) + pool.some(pool.derived, 4)
    samples = samples * (3 if len(samples) < 4 else 1) + pool.some(_of_other_form(pool.corners), 1)
    for index, sample in enumerate(samples):
        everything, *parts = subsets(sample)
        pairs = [(everything, everything)]
        for part in parts:
            rest = tuple(i for i in everything if i not in part or i in sample.eager.mutated)
            pairs += [(part, rest), (rest, part), (everything, part), (part, everything)]
        pairs = list(dict.fromkeys(pairs))
        count = len(pairs) if pool.thorough else 9 if index == 0 else 3
        # Always one in which each level batches what the other does not.
        chosen = [*pairs[1:2], *rng.sample(pairs, min(count, len(pairs)))]
        for outer, inner in list(dict.fromkeys(chosen))[:count]:
            placement = rng.choice([kinds.first, *kinds.PLACEMENTS])
            outer_size, inner_size = rng.choice([(2, 2), (2, 3), (3, 2)])
            levels = (
                place(sample, outer, rng.choice([kinds.first, placement]), outer_size),
                place(sample, inner, placement, inner_size),
            )
            yield Case(sample, levels)


def _of_other_form(corners: Iterable[Sample]) -> list[Sample]:
    """Less the kinks and the mixed dtypes, which say little new about a deeper stack."""
    return [sample for sample in corners if sample.derivation not in ("edges", "ties", "dtype")]


def _of_one_dtype(corners: Iterable[Sample]) -> list[Sample]:
    """The others belong to `vmap_dtypes`, and to the derivatives without vmap."""
    return [sample for sample in corners if sample.derivation != "dtype"]


def _deepened(cases: Iterable[Case], levels: int) -> Iterator[Case]:
    """Adds outer levels of two lanes, which take turns in what they batch."""
    for index, case in enumerate(cases):
        missing = range(index, index + levels - len(case.layouts))
        choices = subsets(case.sample) if missing else []
        outer = (place(case.sample, choices[turn % len(choices)], size=2) for turn in missing)
        yield replace(case, layouts=(*outer, *case.layouts)) if missing else case


def _differentiated(pool: Pool, stack: Stack) -> Iterator[Case]:
    own, made = pool.differentiable
    order, corners = len(stack.modes), pool.differentiable_corners
    if order > 1 and not pool.thorough:
        far = [sample for sample in corners if sample.derivation == "far"]
        rest = pool.some([s for s in _of_other_form(corners) if s not in far], 1)
        corners = far + rest if order == 2 else []
        special = [sample for sample in made if sample.derivation == "values"]
        others = pool.some([sample for sample in made if sample not in special], 3)
        # The stacks of Jacobians share their references, and so can afford more samples.
        is_shared = order == 2 and JACOBIANS.issuperset(stack.names)
        own, made = (
            (own[:12], special + others) if is_shared else (own[: 4 if order == 2 else 2], [])
        )
    for index, sample in enumerate([*own, *made, *corners]):
        choices = _argument_choices(sample, index, pool.thorough)
        if sample.derivation == "dtype" and sample in corners:  # a real one by itself, too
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


def _batched_and_differentiated(pool: Pool) -> Iterator[Case]:
    own, made = pool.differentiable
    samples = own + made if pool.thorough else own[:20] + pool.some(made, 6)
    pairs = spread(samples, _TWISTS_UNDER_DERIVATIVES, per_sample=1, thorough=pool.thorough)
    for index, (sample, layout) in enumerate(pairs):
        one_alone = index % 4 == 3
        wrt = (sample.wrt[index // 4 % len(sample.wrt)],) if one_alone else sample.wrt
        yield Case(sample, (layout,), wrt)
    for sample in pool.some(_of_one_dtype(pool.differentiable_corners), 2):
        yield Case(sample, (place(sample, subsets(sample)[0]),), sample.wrt)


def _takes_vectors_per_lane(stack: Stack) -> bool:
    """Whether a tangent or cotangent is an argument of the innermost vmap."""
    inside = stack.names[len(stack.names) - stack.names[::-1].index("vmap") :]
    return bool(Stack(tuple(name for name in inside if name not in JACOBIANS)).modes)


def _with_shared_vectors(cases: Iterable[Case]) -> Iterator[Case]:
    """Lanes have their own tangents or cotangents. A few share one, or share all else."""
    for index, case in enumerate(cases):
        yield case
        if index % 5 == 0 and not case.sample.eager.mutated:
            yield replace(case, shared_vectors=True)
        if index % 10 == 1 and not case.sample.eager.mutated:
            yield replace(case, layouts=(*case.layouts[:-1], place(case.sample, ())))


def _also_projected(stack: Stack, cases: Iterable[Case]) -> Iterator[Case]:
    """Projections bring finite differences; whole tensors keep the batch dim where it lies."""
    for case in cases:
        if _admits_whole_tensors(stack, case):
            yield case
        yield replace(case, projected=True)


def _admits_whole_tensors(stack: Stack, case: Case) -> bool:
    """A Jacobian would be too large, and the reference for forward mode cannot be nested."""
    if JACOBIANS.intersection(stack.names):
        return False
    is_real = not any(case.sample.tensors[i].is_complex() for i in case.wrt)
    return len(stack.modes) == 1 or (is_real and "forward" not in stack.modes)


def _without_randomness(cases: Iterable[Case]) -> Iterator[Case]:
    """A traced function draws its numbers in its own way, which no reference can follow."""
    calm = [case for case in cases if not case.sample.eager.draws]
    if not calm:
        raise NotApplicable("random-when-traced")
    return iter(calm)


def _thinned(cases: Sequence[Case], count: int) -> Iterator[Case]:
    """The first few, which have the most varied samples, and a seeded choice of the others."""
    rest = range(count // 3, len(cases))
    chosen = random.Random(0).sample(rest, min(len(rest), count - count // 3))
    return chain(cases[: count // 3], (cases[i] for i in sorted(chosen)))


def _plain_calls(stack: Stack, pool: Pool, projects_batches: bool) -> Iterator[Case]:
    """The call that a user would write: the inputs batched in front, a module's state shared."""
    for sample in (pool.differentiable[0] if stack.modes else pool.own)[:3]:
        layout = plain_layout(sample)
        if layout.batched and not (sample.eager.draws and _TRACERS.intersection(stack.names)):
            case = Case(sample, (layout,) * stack.levels, sample.wrt if stack.modes else ())
            yield from _also_projected(stack, [case]) if case.wrt and projects_batches else [case]


def _with_finer_outputs(cases: Iterable[Case]) -> Iterator[Case]:
    """A case has one tolerance, so outputs of a higher precision are also compared alone."""
    for case in cases:
        yield case
        if not case.sample.derivation and (finer := case.sample.with_finer_outputs_only):
            yield replace(case, sample=finer)


def _with_smaller_outputs(cases: Iterable[Case]) -> Iterator[Case]:
    """The first two samples also show their small outputs apart from their large ones."""
    seen: set[Sample] = set()
    for case in cases:
        yield case
        if len(seen) < 2 and case.sample not in seen and not case.sample.derivation:
            seen.add(case.sample)
            yield from (replace(case, focus=focus) for focus in smaller_outputs(case.sample))
