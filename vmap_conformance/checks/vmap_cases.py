"""Chooses the cases of the stacks that hold vmap and no derivative."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.layout_choice import place, spread, subsets
from vmap_conformance.samples.mutations.table import Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Change, Sample

ODD_FORMS = (Change.RANK, Change.SIZE, Change.DIM)  # where rules most often miscount dims


def batched(pool: Pool) -> Iterator[Case]:
    """One level of vmap: every sample and mutant, and the op's aliases and methods."""
    variants = [
        sample.variant(name, fn)
        for name, fn in pool.op.variants.items()
        for sample in pool.select(pool.own, 2)
    ]
    variants = [sample for sample in variants if not sample.eager.fails]
    samples = [*pool.own, *pool.mutants(Tier.COMMON), *variants]
    for sample, layout in spread(samples, effort=pool.effort):
        yield Case(sample, (layout,))
    for tier, count in ((Tier.CORNER, 3), (Tier.RARE, 2)):
        for sample in of_one_dtype(pool.mutants(tier)):
            for subset in subsets(sample)[: pool.effort.limit(count)]:
                yield Case(sample, (place(sample, subset),))
    # An empty input may leave an output that no batched tensor reaches, which vmap must expand.
    for sample in pool.select([s for s in pool.own if s.has_empty_tensor], 2):
        layouts = (kinds.out_dim_second(sample, place(sample, s)) for s in subsets(sample)[:3])
        yield from (Case(sample, (layout,)) for layout in layouts if layout)


def nested(pool: Pool) -> Iterator[Case]:
    """Two levels of vmap, which batch the same tensors or different ones."""
    rng = random.Random(pool.op.name)
    samples = pool.select(pool.own, 10) + pool.select(pool.mutants(Tier.COMMON), 4)
    samples *= 3 if len(samples) < 4 else 1
    samples += pool.select(for_deeper_stacks(pool.mutants(Tier.CORNER)), 1)
    for index, sample in enumerate(samples):
        everything, *parts = subsets(sample)
        pairs = [(everything, everything)]
        for part in parts:
            rest = tuple(i for i in everything if i not in part or i in sample.eager.mutated)
            pairs += [(part, rest), (rest, part), (everything, part), (part, everything)]
        pairs = list(dict.fromkeys(pairs))
        count = pool.effort.limit(3 if index else 9) or len(pairs)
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
    for sample in pool.mutants(Tier.COMMON):
        if sample.derivation in ODD_FORMS and sample not in samples:
            everything = subsets(sample)[0]
            layout = place(sample, everything)
            if sample.derivation == Change.RANK:
                layout = kinds.as_many_lanes_as_rows(sample, layout) or layout
            yield Case(sample, (place(sample, everything, size=2), layout))


def for_deeper_stacks(corners: Iterable[Sample]) -> list[Sample]:
    """Drops the kinks and mixed dtypes, which show little new under more transforms."""
    return [s for s in corners if s.derivation not in (Change.EDGES, Change.TIES, Change.DTYPE)]


def of_one_dtype(corners: Iterable[Sample]) -> list[Sample]:
    """Drops the mixed dtypes, which `vmap_dtypes` and the plain derivatives cover."""
    return [sample for sample in corners if sample.derivation != Change.DTYPE]


def deepened(cases: Iterable[Case], levels: int) -> Iterator[Case]:
    """Pads each case to `levels` with outer vmaps of size 2, which batch each subset in turn."""
    for index, case in enumerate(cases):
        missing = range(index, index + levels - len(case.layouts))
        choices = subsets(case.sample) if missing else []
        outer = (place(case.sample, choices[turn % len(choices)], size=2) for turn in missing)
        yield replace(case, layouts=(*outer, *case.layouts)) if missing else case
