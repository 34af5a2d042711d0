"""Pointwise ops that are smooth at a point where torch's formulas mask, divide or overflow."""

from functools import partial
from math import factorial, log, pi
from typing import Any

import torch
from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import REVERSE, at_higher_order, everywhere, modes
from batch_rules.rules.derivatives.surrogates import (
    Stock,
    also_in_place,
    constant,
    derivatives_of,
    repaired,
    take_apart,
    widened,
)

_SINC_SERIES = [(-(pi**2)) ** n / factorial(2 * n + 1) for n in range(10)]
_SINC_SERIES_RADIUS = 0.15  # beyond it, the quotient's third derivative loses at most two digits


def _is_masked_in_pow(x: Tensor, y: Tensor) -> Tensor:
    """torch masks a base or an exponent of 0, and one derivative turns an exponent of 1 into 0."""
    is_low = ((y == 0) | (y == 1)) & x.isfinite()
    return is_low | (x == 0)


def _is_pow_suspect(x: Tensor, y: Tensor) -> bool:
    order = len(modes(x, y))
    is_complex = x.is_complex() or y.is_complex()
    if order == 0 or (order == 1 and not is_complex):
        return False
    return x.is_complex() != y.is_complex() or not everywhere(lambda: ~_is_masked_in_pow(x, y))


@precedes("aten::pow.Tensor_Tensor", when=_is_pow_suspect)
def power(stock: Stock, x: Tensor, exponent: Tensor) -> Tensor:
    return repaired(constant(stock, x, exponent), partial(_power, stock), x, exponent)


def _power(stock: Stock, value: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # Beside a complex operand, a real one would lose the imaginary part of its tangent.
    x, y = (operand.to(value.device, widened(value).dtype) for operand in (x, y))
    is_masked = _is_masked_in_pow(x, y)
    if not x.is_complex() and is_followed(y):
        is_masked = is_masked & (x >= 0)  # a negative base has no derivative by its exponent
    usual = stock(x.masked_fill(is_masked, 1), y)
    return _power_where_masked(stock, x.where(is_masked, 1), y).where(is_masked, usual)


def _power_where_masked(stock: Stock, x: Tensor, y: Tensor) -> Tensor:
    """x ** y is x ** y0 * exp((y - y0) log x), and for a small whole y0 the first is a product."""
    fixed = y.detach()
    monomials = [torch.ones_like(x), x, x * x, x * x * x]
    is_small = (fixed == 0) | (fixed == 1) | (fixed == 2) | (fixed == 3)
    result = stock(x.masked_fill(is_small, 1), fixed)
    for degree, monomial in enumerate(monomials):
        result = monomial.where(fixed == degree, result)
    if not is_followed(y):
        return result
    return result * ((y - fixed).where(y.isfinite(), 0) * x.where(x != 0, 1).log()).exp()


also_in_place("aten::pow_.Tensor", "aten::pow.Tensor_Tensor", when=_is_pow_suspect)
take_apart("aten::float_power.Tensor_Tensor", when=is_followed)


def _is_base_suspect(base: complex, y: Tensor) -> bool:
    return (base == 0 or isinstance(base, complex)) and is_followed(y)


@derivatives_of("aten::pow.Scalar", "aten::float_power.Scalar", when=_is_base_suspect)
def power_of_number(value: Tensor, base: complex, exponent: Tensor) -> Tensor:
    return torch.pow(torch.full_like(widened(value), base), exponent)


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
