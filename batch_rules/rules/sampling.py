"""Spatial transformers: making a grid, and sampling an image at it."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import prod
from operator import and_, mul
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
    always,
    is_shared,
    lane_dim,
)
from batch_rules.lanes import as_samples
from batch_rules.precision import is_half, widened
from batch_rules.registry import batches, precedes
from batch_rules.rules.derivatives.orders import FORWARD, REVERSE, modes
from batch_rules.rules.derivatives.surrogates import constant, repaired
from batch_rules.shapes import aten, eager, fold, unfold

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SHARPNESS = -0.75


@batches("aten::affine_grid_generator")
def affine_grid(theta: Tensor, size: list[int], align_corners: bool) -> Tensor:
    folded_size = [len(theta) * size[0], *size[1:]]
    return unfold(aten.affine_grid_generator(fold(theta), folded_size, align_corners), len(theta))


@precedes(
    "aten::affine_grid_generator_backward",
    when=lambda grad, size, _: 1 in size[2:] and bool(internals.derivative_modes()),
    skips_probe=always,
)
def affine_grid_backward(stock: Any, grad: Tensor, size: list[int], align_corners: bool) -> Tensor:
    """Along a dim of size 1, torch fills a tensor through memory that it lacks under `grad`."""
    rank = len(size) - 2
    identity = torch.eye(rank + 1, dtype=grad.dtype, device=grad.device)
    points = aten.affine_grid_generator(identity[None, :rank], [1, *size[1:]], align_corners)
    return grad.flatten(1, -2).mT @ torch.nn.functional.pad(points.view(-1, rank), (0, 1), value=1)


def _has_lanes_further_in(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and lane_dim(x) for x in values)


def _mixes_lanes(image: Tensor, grid: Tensor, *_: Any) -> bool:
    return not (is_shared(image) or is_shared(grid)) and _has_lanes_further_in(image, grid)


def grid_sampler(name: str, **options: Any) -> None:
    """torch's rules mix up lanes and samples when a batch has its lanes in another dim than 0."""
    forward, backward = eager(name), eager(f"{name}_backward")
    declare = partial(batches, repairs=True, **options)
    declare(name, when=_mixes_lanes)(partial(as_samples, forward))
    declare(f"{name}_backward", when=_has_lanes_further_in)(partial(as_samples, backward))


grid_sampler("aten::grid_sampler_2d", fixed_in=(2, 15))
grid_sampler("aten::grid_sampler_3d", fixed_in=(2, 15))
grid_sampler("aten::cudnn_grid_sampler")


@precedes("aten::grid_sampler", when=lambda image, grid, *_: _needs_the_formula(image, grid))
def differentiable_grid_sampler(
    stock: Callable[..., Tensor],
    image: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    """A weighted sum of gathered pixels, since the kernel has no forward mode."""
    sizes = image.shape[2:]
    # The grid lists the last dim first.
    coordinates = grid.flatten(1, -2).flip(-1).unbind(-1)
    taps = [
        _taps(along, size, interpolation_mode, padding_mode, align_corners)
        for along, size in zip(coordinates, sizes)
    ]
    pixels = widened(image).flatten(2)
    total: Any = 0
    for corner in product(*taps):
        places, weights, are_inside = zip(*corner)
        place: Any = sum(index * prod(sizes[d + 1 :]) for d, index in enumerate(places))
        values = pixels.gather(2, place[:, None].expand(-1, image.shape[1], -1))
        # A weight of 0 would not hide an infinite pixel.
        values = values.where(reduce(and_, are_inside)[:, None], 0)
        total = total + values * reduce(mul, weights)[:, None]
    total = total.unflatten(2, grid.shape[1:-1])
    if not is_half(image):
        return total
    # The kernel rounds its weights to half precision, so only the derivatives come from the sum.
    value = constant(stock, image, grid, interpolation_mode, padding_mode, align_corners)
    return repaired(value, lambda _: total)


def _needs_the_formula(image: Tensor, grid: Tensor) -> bool:
    """Each kernel has its own way with a coordinate that is not finite, or overflows in pixels."""

    def is_finite_in_pixels() -> Tensor:
        return ((grid.abs() + 1) * max(image.shape[2:], default=1)).isfinite()

    taken = modes(image, grid)
    # From 2.15 the forward kernel has a formula, but in half precision it may take other pixels.
    has_formula = internals.RELEASE >= (2, 15) and REVERSE not in taken and not is_half(image)
    is_needed = FORWARD in taken and not has_formula
    return is_needed and (not internals.can_read_values() or internals.holds(is_finite_in_pixels))


def _taps(
    along: Tensor, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Along one dim, each contributing pixel's index and weight, and whether it is in the image."""
    x = (along + 1) / 2 * (size - 1) if align_corners else ((along + 1) * size - 1) / 2
    if mode != _CUBIC:  # which pads each pixel's position instead
        x = _padded(x, size, padding, align_corners)
    left = x.floor()
    t = widened(x - left)
    if mode == _NEAREST:
        taps = [(x.round(), torch.ones_like(x))]
    elif mode == _LINEAR:
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        weights = _far(t + 1), _near(t), _near(1 - t), _far(2 - t)
        taps = [
            (_padded(left + i - 1, size, padding, align_corners), w) for i, w in enumerate(weights)
        ]
    return [(i.clamp(0, size - 1).long(), w, (i >= 0) & (i < size)) for i, w in taps]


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
