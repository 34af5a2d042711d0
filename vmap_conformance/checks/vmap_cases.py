"""Chooses the cases of the stacks that hold vmap and no derivative."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.layout_choice import place, spread, subsets
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample

ODD_FORMS = ("rank", "size", "dim")  # the derivations in which rules most often miscount dims


def batched(pool: Pool) -> Iterator[Case]:
    variants = [
        sample.variant(name, fn)
        for name, fn in pool.op.variants.items()
        for sample in pool.some(pool.own, 2)
    ]
    variants = [sample for sample in variants if not sample.eager.fails]
    for sample, layout in spread([*pool.own, *pool.derived, *variants], thorough=pool.thorough):
        yield Case(sample, (layout,))
    for sample in of_one_dtype(pool.corners):
        for subset in subsets(sample)[: None if pool.thorough else 3]:
            yield Case(sample, (place(sample, subset),))
    for sample in of_one_dtype(pool.rarities):
        for subset in subsets(sample)[: None if pool.thorough else 2]:
            yield Case(sample, (place(sample, subset),))
    # An empty input may leave an output that no batched tensor reaches, which vmap must expand.
    for sample in pool.some([s for s in pool.own if not all(t.numel() for t in s.tensors)], 2):
        layouts = (kinds.out_dim_second(sample, place(sample, s)) for s in subsets(sample)[:3])
        yield from (Case(sample, (layout,)) for layout in layouts if layout)


def nested(pool: Pool) -> Iterator[Case]:
    rng = random.Random(pool.op.name)
    samples = pool.some(pool.own, 10) + pool.some(pool.derived, 4)
    samples = samples * (3 if len(samples) < 4 else 1) + pool.some(of_other_form(pool.corners), 1)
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
    for sample in pool.derived:
        if sample.derivation in ODD_FORMS and sample not in samples:
            everything = subsets(sample)[0]
            layout = place(sample, everything)
            if sample.derivation == "rank":
                layout = kinds.as_many_lanes_as_rows(sample, layout) or layout
            yield Case(sample, (place(sample, everything, size=2), layout))


def of_other_form(corners: Iterable[Sample]) -> list[Sample]:
    """Less the kinks and the mixed dtypes, which say little new about a deeper stack."""
    return [sample for sample in corners if sample.derivation not in ("edges", "ties", "dtype")]


def of_one_dtype(corners: Iterable[Sample]) -> list[Sample]:
    """The others belong to `vmap_dtypes`, and to the derivatives without vmap."""
    return [sample for sample in corners if sample.derivation != "dtype"]


def deepened(cases: Iterable[Case], levels: int) -> Iterator[Case]:
    """Adds outer levels of two lanes, which take turns in what they batch."""
    for index, case in enumerate(cases):
        missing = range(index, index + levels - len(case.layouts))
        choices = subsets(case.sample) if missing else []
        outer = (place(case.sample, choices[turn % len(choices)], size=2) for turn in missing)
        yield replace(case, layouts=(*outer, *case.layouts)) if missing else case
