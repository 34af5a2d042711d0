"""Kinks at which torch's two modes choose different sides. Reverse mode's choice prevails."""

from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import REVERSE, everywhere, in_forward_mode, modes
from batch_rules.rules.derivatives.surrogates import Stock, constant, derivatives_of, repaired


def _may_tie_in_forward_mode(a: Tensor, b: Tensor) -> bool:
    return in_forward_mode(a, b) and not everywhere(lambda: a != b)


@derivatives_of("aten::fmax", when=_may_tie_in_forward_mode, fixed_in=(2, 14))
def fmax(_: Tensor, a: Tensor, other: Tensor) -> Tensor:
    return a.where((a >= other) | other.isnan(), other)


def _may_meet_zero_beyond_one_gradient(x: Tensor, weight: Tensor) -> bool:
    return modes(x, weight) not in ([], [REVERSE]) and not everywhere(lambda: x != 0)


@derivatives_of("aten::prelu", when=_may_meet_zero_beyond_one_gradient)
def prelu(_: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    per_channel = [-1] + [1] * (x.dim() - 2) if x.dim() else []
    return x.where(x > 0, x * weight.reshape(per_channel))


def _may_be_at_origin_in_forward_mode(y: Tensor, x: Tensor) -> bool:
    return in_forward_mode(y, x) and not everywhere(lambda: (y != 0) | (x != 0))


@precedes("aten::atan2", "aten::arctan2", when=_may_be_at_origin_in_forward_mode)
def atan2(stock: Stock, y: Tensor, other: Tensor) -> Tensor:
    """At the origin the gradient is zero, but the tangent NaN."""

    def off_origin(_: Tensor, y: Tensor, x: Tensor) -> Tensor:
        is_elsewhere = (y != 0) | (x != 0)
        return stock(y.where(is_elsewhere, 0), x.where(is_elsewhere, 1))

    return repaired(constant(stock, y, other), off_origin, y, other)


def _may_bounds_meet(x: Tensor, low: Tensor | None, high: Tensor | None) -> bool:
    if low is None or high is None or not is_followed(low):
        return False
    return not everywhere(lambda: low != high)


@derivatives_of("aten::clamp.Tensor", "aten::clip.Tensor", when=_may_bounds_meet)
def clamp(_: Tensor, x: Tensor, min: Tensor, max: Tensor) -> Tensor:
    """Here forward mode prevails: below two equal bounds, torch's gradient reaches neither."""
    return max.where((min > max) | (x > max), min.where(x < min, x))
