"""Spatial transformers: making a grid, and sampling an image at it."""

from collections.abc import Callable
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import batches, precedes
from batch_rules.shapes import aten, eager, fold, is_beyond_one_backward, unfold

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75


@batches("aten::affine_grid_generator")
def affine_grid(theta: Tensor, size: list[int], align_corners: bool) -> Tensor:
    folded_size = [len(theta) * size[0], *size[1:]]
    return unfold(aten.affine_grid_generator(fold(theta), folded_size, align_corners), len(theta))


def grid_sampler(rank: int) -> None:
    """torch's rules mix up lanes and samples when the two arguments have different in_dims."""
    name = f"aten::grid_sampler_{rank}d"
    forward, backward = eager(name), eager(f"{name}_backward")

    @batches(name, repairs=True, broadcasts=True, fixed_in=(2, 15))
    def rule(image: Tensor, grid: Tensor, *options: Any) -> Tensor:
        if len(image) == len(grid):
            return unfold(forward(fold(image), fold(grid), *options), len(grid))
        if len(image) == 1:  # the lanes' grids make one tall grid
            tall = forward(image[0], grid.movedim(0, 1).flatten(1, 2), *options)
            return tall.unflatten(2, (len(grid), grid.shape[2])).movedim(2, 0)
        deep = forward(image.movedim(0, 1).flatten(1, 2), grid[0], *options)
        return deep.unflatten(1, (len(image), image.shape[2])).movedim(1, 0)

    @batches(f"{name}_backward", repairs=True, fixed_in=(2, 15))
    def backward_rule(grad: Tensor, input: Tensor, grid: Tensor, *options: Any) -> tuple:
        grads = backward(fold(grad), fold(input), fold(grid), *options)
        return tuple(None if each is None else unfold(each, len(grad)) for each in grads)


grid_sampler(2)
grid_sampler(3)


@precedes("aten::grid_sampler")
def differentiable_grid_sampler(
    stock: Callable[..., Tensor],
    image: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    """A weighted sum of gathered pixels, for the derivatives that the kernel has no formula for."""
    if not is_beyond_one_backward() or not _is_ordinary(grid):
        return stock(image, grid, interpolation_mode, padding_mode, align_corners)
    sizes = image.shape[2:]
    # The grid lists the last dim first.
    coordinates = grid.flatten(1, -2).flip(-1).unbind(-1)
    taps = [
        _taps(along, size, interpolation_mode, padding_mode, align_corners)
        for along, size in zip(coordinates, sizes)
    ]
    pixels = image.flatten(2)
    total: Any = 0
    for corner in product(*taps):
        place = sum(index * prod(sizes[d + 1 :]) for d, (index, _) in enumerate(corner))
        weight: Any = prod(weight for _, weight in corner)
        index = torch.as_tensor(place)[:, None].expand(-1, image.shape[1], -1)
        total = total + pixels.gather(2, index) * weight[:, None]
    return total.unflatten(2, grid.shape[1:-1])


def _is_ordinary(grid: Tensor) -> bool:
    """Each kernel treats a coordinate that is not finite in its own way."""
    return not internals.can_read_values() or internals.holds(grid.isfinite)


def _taps(
    along: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one dim, the index and weight of each pixel that contributes."""
    x = (along + 1) / 2 * (size - 1) if align_corners else ((along + 1) * size - 1) / 2
    if mode != _CUBIC:  # which pads each pixel's position instead
        x = _padded(x, size, padding, align_corners)
    left = x.floor()
    t = x - left
    if mode == _NEAREST:
        taps = [(x.round(), torch.ones_like(x))]
    elif mode == _LINEAR:
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
        taps = [
            (_padded(left + i - 1, size, padding, align_corners), w) for i, w in enumerate(weights)
        ]
    return [(i.clamp(0, size - 1).long(), w * ((i >= 0) & (i < size))) for i, w in taps]


def _padded(x: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        x = low + span - ((x - low).remainder(2 * span) - span).abs() if span else x * 0
    if padding == _ZEROS:
        return x
    # On the border itself the kernel's gradient is 0, whereas that of `clamp` is 1.
    return x.where((x > 0) & (x < size - 1), x.detach().clamp(0, size - 1))


def _near(t: Tensor) -> Tensor:
    return ((_CUBIC_SHARPNESS + 2) * t - (_CUBIC_SHARPNESS + 3)) * t * t + 1


def _far(t: Tensor) -> Tensor:
    return _CUBIC_SHARPNESS * (((t - 5) * t + 8) * t - 4)
