"""Mutations that go far from a user's one example, as an OpInfo's many samples do."""

from collections.abc import Iterator
from functools import partial
from math import ceil

import torch
from torch import Tensor

from vmap_conformance.ops.tensors import is_inexact, largest
from vmap_conformance.samples.mutations.operands import arguments_of, is_definite, real_of
from vmap_conformance.samples.sample import Change, Sample

_ENLARGED = 600  # elements, which is past the usual blocks of a kernel


def other_signs(sample: Sample) -> Iterator[Sample]:
    for position in _real_arguments(sample)[:2]:
        yield sample.map_tensors(Change.VALUES, f"tensor {position} negated", torch.neg, [position])


def other_magnitudes(sample: Sample) -> Iterator[Sample]:
    """Small values, and values of both signs on a grid up to 24: each side of the usual clamps."""

    def spread(tensor: Tensor) -> Tensor:
        shares = torch.arange(tensor.numel(), device=tensor.device).mul(2.4).cos().view_as(tensor)
        return (shares**3 * 24 + tensor / (largest(tensor) or 1.0) / 4).to(tensor.dtype)

    for position in _real_arguments(sample)[:1]:
        factor = 1 / (16 * max(1.0, largest(sample.tensors[position])))
        shrink = partial(torch.mul, other=factor)
        yield sample.map_tensors(Change.VALUES, "small values", shrink, [position])
        yield sample.map_tensors(Change.VALUES, "values from -24 to 24", spread, [position])


def enlarged(sample: Sample) -> Iterator[Sample]:
    """With a long first dim, and with a long last one, in every tensor that has that size."""
    arguments = arguments_of(sample)
    first = max((sample.tensors[i] for i in arguments), key=torch.numel, default=None)
    if first is None or not 0 < first.numel() < _ENLARGED or is_definite(first):
        return
    for size in dict.fromkeys(first.shape[:1] + first.shape[-1:]):
        times = ceil((_ENLARGED / first.numel()) ** (1 / first.shape.count(size)))
        how = f"sizes of {size} made {size * times}"
        yield sample.map_tensors(Change.SIZE, how, partial(_tiled, size, times), arguments)


def _tiled(size: int, times: int, tensor: Tensor) -> Tensor:
    tiled = tensor.repeat([times if n == size else 1 for n in tensor.shape])
    if (
        not is_inexact(tensor)
        or tiled.shape == tensor.shape
        or (tensor == tensor.real.round()).all()
    ):
        return tiled  # indices and labels must keep their values
    factors = 0.75 + torch.arange(tiled.numel(), device=tensor.device).sin().view_as(tiled) / 4
    return (tiled * factors).to(tensor.dtype)


def _real_arguments(sample: Sample) -> list[int]:
    return [i for i in real_of(sample) if i not in sample.state]
