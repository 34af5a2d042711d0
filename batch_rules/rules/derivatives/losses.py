"""Losses whose formulas fail in forward mode, or where a logarithm's argument is zero."""

from math import exp, pi
from typing import Any

import torch
from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import (
    FORWARD,
    everywhere,
    in_forward_mode,
    is_tangent_reversed,
    modes,
)
from batch_rules.rules.derivatives.surrogates import Stock, constant, derivatives_of, repaired
from batch_rules.shapes import MEAN, NONE

# The bounds that `binary_cross_entropy` puts on a logarithm, and its formulas on a denominator.
_LOWEST_LOG = -100
_LOWEST_DENOMINATOR = 1e-12
_LOWEST_DENOMINATOR_OF_GRADIENT = 9.999999960041972e-13  # the same, rounded to float32


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _in_forward_mode_at_higher_order(*args: Any) -> bool:
    taken = modes(*args)
    return FORWARD in taken and len(taken) > 1


@derivatives_of("aten::mse_loss", when=_in_forward_mode_at_higher_order)
def mse_loss(_: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """The forward formula of its backward writes into a tensor of zeros that is immutable."""
    return _reduced((x - target).square(), reduction)


def _is_saturated(x: Tensor, target: Tensor) -> bool:
    uses_formula_for_target = is_followed(target) or in_forward_mode(x)
    return uses_formula_for_target and not everywhere(lambda: (x > exp(_LOWEST_LOG)) & (x < 1))


@precedes(
    "aten::binary_cross_entropy",
    when=lambda x, target, *_: is_tangent_reversed(x, target) or _is_saturated(x, target),
)
def binary_cross_entropy(stock: Stock, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    if _is_saturated(x, target):
        return repaired(constant(stock, x, target, *rest), _cross_entropy, x, target, *rest)
    # Where one operand has no tangent, torch writes to the immutable zeros that stand for it.
    zero = 0 * (x + target.reshape(x.shape))
    return stock(x + zero, target + zero.reshape(target.shape), *rest)


def _cross_entropy(
    value: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """The formula for the target lacks the bound on the logarithms, and so is infinite at 0 and 1.

    Those for the input have a bound of their own, which is kept so that the modes agree.
    """
    fixed, target = x.detach(), target.reshape(x.shape)
    is_edge = fixed * (1 - fixed) < _LOWEST_DENOMINATOR
    inner = x.masked_fill(is_edge, 0.5)
    log_yes = inner.log().where(~is_edge, fixed.log().clamp_min(_LOWEST_LOG))
    log_no = (-inner).log1p().where(~is_edge, (-fixed).log1p().clamp_min(_LOWEST_LOG))
    step, miss = (x - fixed).where(is_edge, 0), fixed - target
    linear = step * miss / _LOWEST_DENOMINATOR_OF_GRADIENT
    quadratic = (step / _LOWEST_DENOMINATOR).square() * miss.abs() / 2
    losses = linear + quadratic - target * log_yes - (1 - target) * log_no
    return _reduced(losses if weight is None else losses * weight, reduction)


@precedes(
    "aten::poisson_nll_loss",
    when=lambda x, target, log_input, full, *_: full and is_followed(target),
)
def poisson_nll_loss(
    stock: Stock, x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    """torch takes the logarithm for Stirling's term before it masks the targets up to 1."""
    is_small = target <= 1
    count = target.masked_fill(is_small, 1)
    stirling = count * count.log() - count + 0.5 * torch.log(2 * pi * count)
    losses = stock(x, target, log_input, False, eps, NONE)
    return _reduced(losses + stirling.masked_fill(is_small, 0), reduction)
