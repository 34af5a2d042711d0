"""Samples in the corners of an op's domain, and with the options that its own samples leave out.

As in `derived`, each function proposes samples and the pool keeps those that the eager op accepts.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.ops.parameters import Parameter
from vmap_conformance.ops.quirks import CONTRACT_OPTIONS, ENUMERATED_OPTIONS, Trait
from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.derived import Derivation, arguments_of, inexact_of, is_definite
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.template import ArgumentKey, Template

_SIZE_NAMES = ("output_size", "size")
_MAX_BINS = 200


def real_of(sample: Sample) -> list[int]:
    """Real tensors whose entries may be anything, which those of a definite matrix may not."""
    tensors = sample.tensors
    return [
        i for i in inexact_of(sample) if not (tensors[i].is_complex() or is_definite(tensors[i]))
    ]


def on_edges(sample: Sample) -> Iterator[Sample]:
    """Values exactly on the call's bounds, on the bins between them, and on -1 and 1."""
    bounds = bounds_of(sample)
    edges = [*bounds, -1.0, 1.0]
    counts = [n for _, n in sample.template.constants() if type(n) is int and 1 < n <= _MAX_BINS]
    if counts and len(set(bounds)) > 1:
        low, high = min(bounds), max(bounds)
        edges += [low + (high - low) * i / counts[0] for i in range(1, counts[0])]
    for position in real_of(sample)[:2]:
        change = partial(with_edges, edges=edges)
        yield sample.map_tensors("edges", f"tensor {position} on edges", change, [position])


def bounds_of(sample: Sample) -> list[float]:
    numbers = [v for _, v in sample.template.constants() if type(v) in (int, float)]
    return [n for n in numbers if isinstance(n, float)] or numbers[1:]


def with_edges(tensor: Tensor, edges: Sequence[float]) -> Tensor:
    """Every fourth entry stays, so that lanes still differ."""
    index = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
    values = torch.tensor(edges, dtype=torch.float64).to(tensor)
    return tensor.where(index % 4 == 3, values[(index - index // 4) % len(edges)])


def ties(sample: Sample) -> Iterator[Sample]:
    """Few distinct values, and a second operand that coincides with the first."""
    positions = real_of(sample)
    for first in positions[:1]:
        if sample.tensors[first].numel() > 1:
            yield sample.map_tensors(
                "ties", "ties", lambda t: 0.3 + 0.4 * (t > t.mean()).to(t), [first]
            )
    if pair := _first_alike(sample):
        lanes = tuple(
            tuple(lane[pair[0]].clone() if i == pair[1] else t for i, t in enumerate(lane))
            for lane in sample.lanes
        )
        yield sample.derive("ties", f"tensors {pair[0]} and {pair[1]} equal", lanes=lanes)


def _first_alike(sample: Sample) -> list[int]:
    """The first two real tensors, if they have one shape and dtype."""
    pair = real_of(sample)[:2]
    kinds = {(sample.tensors[i].shape, sample.tensors[i].dtype) for i in pair}
    return pair if len(pair) == 2 and len(kinds) == 1 else []


def far_apart(sample: Sample) -> Iterator[Sample]:
    """So far that even 2 to the power of their difference overflows."""
    if len(sample.tensors) == 2 and (pair := _first_alike(sample)):
        lanes = tuple((lane[pair[0]] - 500, lane[pair[1]] + 600) for lane in sample.lanes)
        yield sample.derive("far", "operands far apart", lanes=lanes)


def real_beside_complex(sample: Sample) -> Iterator[Sample]:
    def change(tensor: Tensor) -> Tensor:
        return torch.complex(tensor, 0.5 - tensor / 4)

    positions = [i for i in real_of(sample) if sample.tensors[i].itemsize >= 4]
    for position in positions[:2] if len(positions) == 2 else ():
        yield sample.map_tensors("dtype", f"tensor {position} complex", change, [position])


def without_optional_tensors(sample: Sample) -> Iterator[Sample]:
    """Each later tensor left out, and each alone kept: a rule has a branch for every mix."""
    later = [i for i in arguments_of(sample)[1:6] if (i,) in sample.template.slots.values()]
    optional = [i for i in later if not _without(sample, [i]).eager.fails]
    mixes = [[i] for i in optional] + [[j for j in optional if j != i] for i in optional]
    for left_out in dict.fromkeys(map(tuple, [*mixes, optional])):
        if left_out:
            yield _without(sample, left_out)


def _without(sample: Sample, positions: Sequence[int]) -> Sample:
    for position in sorted(positions, reverse=True):
        sample = sample.with_constant("options", f"tensor {position} None", position, None)
    return sample


def one_sample(sample: Sample) -> Iterator[Sample]:
    """Without a dim that all tensors have, in whatever place: the unbatched form of `ctc_loss`."""
    shapes = [sample.tensors[i].shape for i in arguments_of(sample)]
    for size in sorted(set.intersection(*map(set, shapes)) if len(shapes) > 1 else ()):
        if any(shape.index(size) for shape in shapes):  # else `other_ranks` has made it

            def change(tensor: Tensor, size: int = size) -> Tensor:
                return tensor.select(tensor.shape.index(size), 0).clone()

            how = f"without dims of {size}"
            made = sample.map_tensors("rank", how, change, arguments_of(sample))
            yield _at_full_length(made) if made.eager.fails else made


def _at_full_length(sample: Sample) -> Sample:
    """One sequence has no padding, so its 0-d integers become the lengths of its first tensors."""
    counts = [i for i, t in enumerate(sample.tensors) if not (t.dim() or is_inexact(t))]
    for position, sequence in zip(counts, (t for t in sample.tensors if t.dim())):
        full = partial(torch.full_like, fill_value=len(sequence))
        sample = sample.map_tensors("rank", f"tensor {position} the length", full, [position])
    return sample


def key_in(sample: Sample, parameter: Parameter) -> ArgumentKey:
    is_positional = parameter.position in sample.template.arguments
    return parameter.position if is_positional and parameter.position else parameter.name


def output_of_size_one(sample: Sample) -> Iterator[Sample]:
    keys = {key_in(sample, p) for p in sample.op.parameters if p.name in _SIZE_NAMES}
    for key, value in sample.template.constants():
        if key in keys and isinstance(value, int | tuple | list):
            ones = 1 if isinstance(value, int) else (1,) * len(value)
            yield sample.with_argument("size", key, ones)


def with_a_shorter_window(sample: Sample) -> Iterator[Sample]:
    """A last operand of less than its default length, which the op must then pad."""
    last = arguments_of(sample)[1:][-1:]
    if (
        last
        and sample.tensors[last[0]].dim() == 1
        and (length := len(sample.tensors[last[0]]) - 2) > 0
    ):
        shorter = sample.map_tensors(
            "size", "last tensor shorter", lambda t: t[:length].clone(), last
        )
        names = {key_in(sample, p) for p in sample.op.parameters if p.name.endswith("_length")}
        yield from (shorter.with_argument("size", key, length) for key in sorted(names, key=str))


def with_default_numbers(sample: Sample) -> Iterator[Sample]:
    """Without its numeric keywords, whose defaults often mean "take it from the data"."""
    given = sample.template.arguments
    kept = {k: v for k, v in given.items() if isinstance(k, int) or type(v) not in (int, float)}
    if len(given) - len(kept) > 1:
        yield sample.derive("options", "default numbers", template=Template(kept))


def options_unseen_in(samples: Sequence[Sample]) -> Derivation:
    """Each boolean and enumerated option at the values that none of these samples gives it."""

    def value_in(sample: Sample, parameter: Parameter) -> Any:
        value = sample.template.arguments.get(key_in(sample, parameter), parameter.default)
        return value if isinstance(value, bool | str | None) else ...

    def other_options(sample: Sample) -> Iterator[Sample]:
        for parameter in {p.name: p for p in reversed(sample.op.parameters)}.values():
            value = value_in(sample, parameter)
            choices = (
                [not value]
                if isinstance(value, bool)
                else ENUMERATED_OPTIONS.get(parameter.name, ())
            )
            if value is not ... and parameter.name not in CONTRACT_OPTIONS:
                seen = {value_in(other, parameter) for other in samples} if choices else ()
                for choice in (choice for choice in choices if choice not in seen):
                    yield sample.with_argument("options", key_in(sample, parameter), choice)

    return other_options


def with_ignored_triangle(sample: Sample) -> Iterator[Sample]:
    """Without the wrapper that keeps an OpInfo's derivatives off the triangle that it ignores."""
    if sample.wrapper and Trait.IGNORES_A_TRIANGLE in sample.op.traits:
        yield sample.derive("triangle", "both triangles", wrapper=None)


OF_VALUES: tuple[Derivation, ...] = (on_edges, ties, far_apart)
OF_FORM: tuple[Derivation, ...] = (
    real_beside_complex,
    without_optional_tensors,
    one_sample,
    output_of_size_one,
    with_a_shorter_window,
    with_default_numbers,
    with_ignored_triangle,
)
