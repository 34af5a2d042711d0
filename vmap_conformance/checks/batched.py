"""The checks that give vmap unusual calls: no lanes, in-place, invalid, or of mixed dtypes."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case, Check, Promise, Setting, Trial
from vmap_conformance.checks.layout_choice import place, spread, subsets
from vmap_conformance.checks.stack import Stack
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples import derived
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.steps import Step

_VMAP = Stack(("vmap",))


def build(case: Case, setting: Setting, promise: Promise = Promise.EQUALS) -> Trial:
    trial = _VMAP.build(case, setting)
    return trial if trial.promise is promise else replace(trial, promise=promise)


def empty_cases(pool: Pool) -> Iterator[Case]:
    samples = pool.some(pool.own, 12) + pool.some(pool.derived, 8)
    odd = (*derived.DEGENERATE, derived.ambiguous_ranks)
    samples += [s for s in pool.derived if derived.is_made_by(s, odd) and s not in samples]
    for sample, layout in spread(samples, [kinds.plain], thorough=pool.thorough):
        yield Case(sample, (replace(layout, size=0),))


def build_empty(case: Case, setting: Setting) -> Trial:
    """The reference runs two lanes and drops them, which leaves the shape and dtype."""
    (layout,) = case.layouts
    trial = build(replace(case, layouts=(replace(layout, size=2),)), setting)
    emptied = Step(partial(forms.on_no_lanes, in_dims=layout.in_dims), partial(forms.without_lanes))
    return replace(trial, case=case, steps=[emptied, *trial.steps])


def inplace_cases(pool: Pool) -> Iterator[Case]:
    fn = pool.op.inplace or pool.op.fn
    sources = pool.own + pool.derived
    if not pool.op.inplace:
        sources = [sample for sample in sources if sample.eager.mutated]
    samples = [s.variant("in place", fn, in_place=True) for s in pool.some(sources, 24)]
    # A lane that grew would run into the next, in the loop as well.
    samples = [s for s in samples if s.eager.mutated and not s.eager.grows]
    # The op is given a copy of the batch, and a copy has no gaps.
    twists = [twist for twist in kinds.TWISTS if twist is not kinds.gapped]
    for sample, layout in spread(samples, twists, thorough=pool.thorough):
        yield Case(sample, (layout,))
    for sample in pool.some(samples, 6):
        operands = tuple(i for i in range(len(sample.tensors)) if i not in sample.eager.mutated)
        for subset in dict.fromkeys([operands, *((i,) for i in operands[:3])] if operands else []):
            sizes = {3, *(n for n in sample.tensors[0].shape[:1] if 1 < n < 7)}
            yield from (Case(sample, (place(sample, subset, size=n),)) for n in sorted(sizes))


def build_inplace(case: Case, setting: Setting) -> Trial:
    trial = replace(build(case, setting), loop_key=None)  # this loop leaves lanes where they lie
    level, *inner = trial.steps
    assert level.reference
    if set(case.sample.eager.mutated) <= set(case.layouts[0].batched):
        level = level._replace(reference=partial(level.reference, copy=False))
        return replace(trial, steps=[Step.shared(forms.with_inputs), level, *inner])
    # The reference gives each lane its own copy to write to, to see if one would have done.
    copying = partial(forms.with_inputs)
    layers = [Step(copying, None), level, Step(None, copying), *inner]
    return replace(trial, steps=layers, promise=Promise.REFUSES)


def error_cases(pool: Pool) -> Iterator[Case]:
    rng = random.Random(pool.op.name)
    for sample in pool.invalid:
        everything, *parts = subsets(sample)
        for subset in [everything, *(parts if pool.thorough else parts[:3])]:
            layout = place(sample, subset)
            # A batch as long as a missing dim can stand in for it.
            layouts = [twist(sample, layout) or layout for twist in kinds.SIZES]
            for chosen in layouts if pool.thorough else {layout: 0, rng.choice(layouts[1:]): 0}:
                yield Case(sample, (chosen,))


def build_error(case: Case, setting: Setting) -> Trial:
    """Whatever the layout, the loop over dense tensors begins with the call that raises."""
    trial = build(case, setting, Promise.REJECTS)
    is_dense = all(tensor.is_contiguous() for tensor in case.sample.tensors)
    return replace(trial, loop_key="any layout") if is_dense else trial


def _is_safe_to_call(sample: Sample) -> bool:
    return not (sample.eager.grows or sample.eager.crashes)


def _runs(sample: Sample) -> bool:
    return Trait.LOOPS_BY_VALUE not in sample.op.traits and not (
        sample.eager.fails or sample.eager.grows
    )


def dtype_cases(pool: Pool) -> Iterator[Case]:
    mixed = pool.derive(pool.own, [derived.mixed_dtypes], _is_safe_to_call, per_kind=3)
    degenerate = [
        sample for sample in pool.derived if derived.is_made_by(sample, derived.DEGENERATE)
    ][:1]
    for sample in chain(mixed, pool.derive(degenerate, [derived.mixed_dtypes], _is_safe_to_call)):
        everything, *parts = subsets(sample)
        for subset in [everything, *parts[:4]]:
            yield Case(sample, (place(sample, subset, size=2),))
    for sample in pool.derive(pool.own, [derived.numbers_beyond_the_dtype], _runs, per_kind=1):
        yield Case(sample, (place(sample, (0,), size=2),))
    for sample in (
        sample for sample in pool.corners + pool.rarities if sample.derivation == "dtype"
    ):
        yield Case(sample, (place(sample, subsets(sample)[0], size=2),))
    for source in pool.some(pool.own, 6):
        for sample in derived.keyed(derived.single_precision, source):
            for subset in subsets(sample)[:4] if not sample.eager.fails else ():
                yield Case(sample, (place(sample, subset, size=2),), autocast=True)


EMPTY = Check(empty_cases, build_empty)
INPLACE = Check(inplace_cases, build_inplace, "no-inplace-variant")
ERRORS = Check(error_cases, build_error, "no-invalid-input")
DTYPES = Check(dtype_cases, partial(build, promise=Promise.MIRRORS))
