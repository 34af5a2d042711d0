"""The checks of vmap alone."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from vmap_conformance.batching import spread as kinds
from vmap_conformance.batching.layout import batch_sample
from vmap_conformance.batching.spread import place, spread, subsets
from vmap_conformance.checks import forms, steps
from vmap_conformance.checks.case import Case, Check, Promise, Setting, Step, Trial
from vmap_conformance.compare import coarsest
from vmap_conformance.ops import derived
from vmap_conformance.ops.pool import Pool


def precision_of(case: Case) -> torch.dtype:
    dtypes = [t.dtype for t in (*case.sample.tensors, *case.sample.eager.outputs)]
    return coarsest(dtypes + [torch.bfloat16] * case.autocast)


def build(case: Case, setting: Setting, promise: Promise = Promise.EQUALS) -> Trial:
    levels = [steps.vmap(setting.api, level, steps.randomness_for(case)) for level in case.layouts]
    inputs = batch_sample(case.sample, case.layouts)
    layers = levels + steps.around_op(case)
    return Trial(case, layers, inputs, precision_of(case), promise, loop_key=case.as_a_loop_sees_it)


def vmap_cases(pool: Pool) -> Iterator[Case]:
    variants = [
        sample.derive("variant", name, fn=fn)
        for name, fn in pool.op.variants.items()
        for sample in pool.some(pool.own, 2)
    ]
    variants = [sample for sample in variants if not sample.eager.error]
    for sample, layout in spread([*pool.own, *pool.derived, *variants], thorough=pool.thorough):
        yield Case(sample, (layout,))


def nested_cases(pool: Pool) -> Iterator[Case]:
    rng = random.Random(pool.op.name)
    samples = pool.some(pool.own, 10) + pool.some(pool.derived, 4)
    for index, sample in enumerate(samples * (3 if len(samples) < 4 else 1)):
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


def empty_cases(pool: Pool) -> Iterator[Case]:
    samples = pool.some(pool.own, 12) + pool.some(pool.derived, 8)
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
    samples = [
        s.derive("variant", "in place", fn=fn, in_place=True) for s in pool.some(sources, 24)
    ]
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


def dtype_cases(pool: Pool) -> Iterator[Case]:
    mixed = pool.derive(pool.own, [derived.mixed_dtypes], lambda s: not s.eager.grows, per_kind=3)
    for sample in mixed:
        everything, *parts = subsets(sample)
        for subset in [everything, *parts[:4]]:
            yield Case(sample, (place(sample, subset, size=2),))
    for source in pool.some(pool.own, 6):
        for sample in derived.single_precision(source):
            for subset in subsets(sample)[:4] if not sample.eager.error else ():
                yield Case(sample, (place(sample, subset, size=2),), autocast=True)


VMAP = Check(vmap_cases, build)
NESTED = Check(nested_cases, build)
EMPTY = Check(empty_cases, build_empty)
INPLACE = Check(inplace_cases, build_inplace, "no-inplace-variant")
ERRORS = Check(error_cases, build_error, "no-invalid-input")
DTYPES = Check(dtype_cases, partial(build, promise=Promise.MIRRORS))
