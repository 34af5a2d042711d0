"""Pointwise ops that are smooth at a point where torch's formulas mask, divide or overflow."""

from functools import partial
from math import factorial, log, pi
from typing import Any

import torch
from torch import Tensor

from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import REVERSE, at_higher_order, everywhere, modes
from batch_rules.rules.derivatives.surrogates import (
    also_in_place,
    derivatives_of,
)

_SINC_SERIES = [(-(pi**2)) ** n / factorial(2 * n + 1) for n in range(10)]
_SINC_SERIES_RADIUS = 0.15  # beyond it, the quotient's third derivative loses at most two digits


def _is_near_zero_at_higher_order(x: Tensor) -> bool:
    return at_higher_order(x) and not everywhere(lambda: x.abs() >= _SINC_SERIES_RADIUS)


@derivatives_of("aten::sinc", "aten::special_sinc", when=_is_near_zero_at_higher_order)
def sinc(_: Tensor, x: Tensor) -> Tensor:
    is_near = x.detach().abs() < _SINC_SERIES_RADIUS
    square, angle = x.where(is_near, 0).square(), pi * x.masked_fill(is_near, 1)
    series = torch.zeros_like(square)
    for coefficient in reversed(_SINC_SERIES[1:]):
        series = (series + coefficient) * square
    return series.where(is_near, angle.sin() / angle)


also_in_place("aten::sinc_", "aten::sinc", when=_is_near_zero_at_higher_order)


def _are_far_apart_at_higher_order(a: Tensor, b: Tensor) -> bool:
    """torch's formula has exp(b - a) in a denominator, which each further derivative squares."""
    order = len(modes(a, b))
    if order < 2:
        return False
    limit = log(torch.finfo(torch.result_type(a, b)).max) / 2 ** (order - 1)
    return not everywhere(lambda: (a - b).abs() < 0.9 * limit)


def _log_of_sum(log_of_base: float, _: Tensor, a: Tensor, other: Tensor) -> Tensor:
    is_larger = a.real > other.real
    high, low = a.where(is_larger, other), other.where(is_larger, a)
    gap = (low - high).masked_fill(high.isinf(), -torch.inf)
    return high + (gap * log_of_base).exp().log1p() / log_of_base


derivatives_of("aten::logaddexp", when=_are_far_apart_at_higher_order)(partial(_log_of_sum, 1))
derivatives_of("aten::logaddexp2", when=_are_far_apart_at_higher_order)(
    partial(_log_of_sum, log(2))
)


def _is_clamped_at_higher_order(x: Tensor, eps: float | None) -> bool:
    if eps is None or eps <= 0 or not at_higher_order(x):
        return False
    return not everywhere(lambda: (x > 0) & (x < 1))


@derivatives_of("aten::logit", "aten::special_logit", when=_is_clamped_at_higher_order)
def logit(_: Tensor, x: Tensor, eps: float) -> Tensor:
    inside = x.masked_fill((x < eps) | (x > 1 - eps), 0.5)
    return inside.log() - (-inside).log1p()


def _has_no_direction(radius: Tensor, angle: Tensor) -> bool:
    return REVERSE in modes(radius, angle) and not everywhere(lambda: radius > 0)


@derivatives_of("aten::polar", when=_has_no_direction)
def polar(_: Tensor, radius: Tensor, angle: Tensor) -> Tensor:
    """torch's gradient reads the angle off the result, which takes a positive radius."""
    return torch.complex(radius * angle.cos(), radius * angle.sin())


@derivatives_of(
    "aten::hardshrink", "aten::softshrink", when=lambda x, lambd: lambd == 0 and is_followed(x)
)
def shrink_by_nothing(_: Tensor, x: Tensor, lambd: Any) -> Tensor:
    return x
