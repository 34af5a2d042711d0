"""Rarer corners than those of `corners`, which only the cheapest checks can afford.

Each function proposes samples, and the pool keeps those that the eager op accepts.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from vmap_conformance.ops.tensors import identical
from vmap_conformance.samples import corners
from vmap_conformance.samples.corners import bounds_of, key_in, real_of, with_edges
from vmap_conformance.samples.derived import Derivation, inexact_of
from vmap_conformance.samples.sample import Sample

_SIZE_NAMES = ("output_size", "size", "n", "s", "k", "bins")


def on_mirrored_edges(sample: Sample) -> Iterator[Sample]:
    """Values on the negative of each bound, and halfway between integers."""
    edges = [*(-bound for bound in bounds_of(sample)), 0.5, -0.5, 2.5]
    for position in real_of(sample)[:1]:
        change = partial(with_edges, edges=edges)
        yield sample.map_tensors("edges", "on mirrored edges", change, [position])


def all_equal(sample: Sample) -> Iterator[Sample]:
    """In the first lane all entries tie, along any dim. A half keeps their sums exact."""
    for position in (i for i in real_of(sample)[:1] if sample.tensors[i].numel() > 1):
        first = tuple(
            torch.full_like(t, 0.5) if i == position else t for i, t in enumerate(sample.tensors)
        )
        yield sample.derive("edges", "all entries equal", lanes=(first, *sample.lanes[1:]))


def coinciding_operands(sample: Sample) -> Iterator[Sample]:
    """The first operand twice the second, or a later pair equal."""
    for a, b in combinations(real_of(sample)[:3], 2):
        if sample.tensors[a].shape == sample.tensors[b].shape:
            factor = 2 if (a, b) == (0, 1) else 1
            lanes = tuple(
                tuple(factor * lane[b].to(t) if i == a else t for i, t in enumerate(lane))
                for lane in sample.lanes
            )
            yield sample.derive("ties", f"tensor {a} {factor} times tensor {b}", lanes=lanes)


def complex_among_many(sample: Sample) -> Iterator[Sample]:
    """One of three or more operands complex, or one of two a Python complex."""
    positions = [i for i in real_of(sample) if sample.tensors[i].itemsize >= 4]
    for position in positions[:3] if len(positions) > 2 else ():
        how = f"tensor {position} complex"
        yield sample.map_tensors("dtype", how, lambda t: torch.complex(t, 0.5 - t), [position])
    if positions == [0, 1]:
        yield sample.with_constant("dtype", "tensor 1 a Python complex", 1, 0.5 + 1j)


def one_size_of_one(sample: Sample) -> Iterator[Sample]:
    """The first or the last size of the output is 1."""
    keys = {key_in(sample, p) for p in sample.op.parameters if p.name in _SIZE_NAMES}
    for key, value in sample.template.constants():
        if key in keys and type(value) is int:
            yield sample.with_argument("size", key, 1)
        elif key in keys and isinstance(value, tuple | list) and value:
            for sizes in dict.fromkeys([(1, *value[1:]), (*value[:-1], 1)]):
                yield sample.with_argument("size", key, sizes)


def junk_in_a_triangle(sample: Sample) -> Iterator[Sample]:
    """Other values in whichever triangle of a matrix the eager op turns out to ignore."""

    def with_junk(triangle: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
        return matrix + triangle(torch.ones_like(matrix))

    triangles = {
        "upper": partial(torch.triu, diagonal=1),
        "lower": partial(torch.tril, diagonal=-1),
    }
    for position in inexact_of(sample)[:2] if not sample.eager.draws else ():
        shape = sample.tensors[position].shape
        for name in triangles if len(shape) > 1 and shape[-1] == shape[-2] > 1 else ():
            how, change = f"junk in the {name} triangle", partial(with_junk, triangles[name])
            made = sample.map_tensors("triangle", how, change, [position])
            if not made.eager.fails and not _has_another_result(made, sample):
                yield made


def telling_options(samples: Sequence[Sample]) -> Derivation:
    """The unseen options where they change the result, also with optional tensors left out."""
    unseen = corners.options_unseen_in(samples)

    def options_that_tell(sample: Sample) -> Iterator[Sample]:
        for flipped in unseen(sample):
            if not flipped.eager.fails and _has_another_result(flipped, sample):
                yield flipped
                yield from corners.without_optional_tensors(flipped)

    return options_that_tell


def _has_another_result(made: Sample, source: Sample) -> bool:
    ours, theirs = made.eager.outputs, source.eager.outputs
    return len(ours) != len(theirs) or not all(map(identical, ours, theirs))


AT_KINKS: tuple[Derivation, ...] = (on_mirrored_edges, all_equal)
OF_VALUES: tuple[Derivation, ...] = (*AT_KINKS, coinciding_operands)
OF_FORM: tuple[Derivation, ...] = (complex_among_many, one_size_of_one, junk_in_a_triangle)
