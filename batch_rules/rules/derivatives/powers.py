"""Powers. torch's formulas mask a base or an exponent of zero, and drop imaginary parts."""

from functools import partial

import torch
from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import (
    everywhere,
    in_forward_mode,
    is_tangent_reversed,
    modes,
)
from batch_rules.rules.derivatives.surrogates import (
    Stock,
    also_in_place,
    constant,
    derivatives_of,
    repaired,
    take_apart,
    widened,
)

# At a base of 0, every exponent has the first four derivatives of one of these.
_DEGREES = [halves / 2 for halves in range(-1, 10)]


def _is_masked(x: Tensor, y: Tensor) -> Tensor:
    """An exponent of 1 counts, since one derivative turns it into 0."""
    return (x == 0) | (((y == 0) | (y == 1)) & x.isfinite())


def _may_be_wrong(x: Tensor, y: Tensor) -> bool:
    order = len(modes(x, y))
    if order == 0 or (order == 1 and not (x.is_complex() or y.is_complex())):
        return False
    if x.is_complex() != y.is_complex():
        return True
    if not x.is_complex() and is_tangent_reversed(x, y) and not everywhere(lambda: x > 0):
        return True  # the tangent takes the logarithm of the base, even for a constant exponent
    spares_exponent = everywhere(lambda: (y != 0) & (y != 1) if order > 2 else y != 0)
    if is_followed(y):
        return not (spares_exponent and everywhere(lambda: x != 0))
    return not (spares_exponent or everywhere(lambda: x != 0))


@precedes("aten::pow.Tensor_Tensor", when=_may_be_wrong)
def power(stock: Stock, x: Tensor, exponent: Tensor) -> Tensor:
    return repaired(constant(stock, x, exponent), partial(_power, stock), x, exponent)


def _power(stock: Stock, value: Tensor, x: Tensor, y: Tensor) -> Tensor:
    # Beside a complex operand, a real one would lose the imaginary part of its tangent.
    x, y = (operand.to(value.device, widened(value).dtype) for operand in (x, y))
    if x.is_complex() or everywhere(lambda: x >= 0):
        return _without_masks(stock, x, y)
    is_mirrored = (x < 0) & (y.detach() % 1 == 0)
    result = _without_masks(stock, (-x).where(is_mirrored, x), y)
    # A negative base has no derivative by its exponent. This constant has NaN for one.
    undefined = (y - y.detach()).where(is_mirrored, 1).square().sqrt()
    return (-result).where(is_mirrored & (y.detach() % 2 == 1), result) + undefined


def _without_masks(stock: Stock, x: Tensor, y: Tensor) -> Tensor:
    """Where torch would mask, x ** y is x ** y0 * exp((y - y0) log x), with a number for y0."""
    is_masked = _is_masked(x, y)
    result = stock(x.masked_fill(is_masked, 1), y)
    fixed = y.detach().real
    degrees = ((fixed.floor() + fixed.ceil()) / 2).clamp(_DEGREES[0], _DEGREES[-1])
    change = (y - y.detach()).where(y.isfinite(), 0)
    growth = (change * x.where(is_masked & (x != 0), 1).log()).exp()
    for degree in _DEGREES:
        is_chosen = is_masked & (degrees == degree)
        if not everywhere(is_chosen.logical_not):
            result = (x.where(is_chosen, 1) ** degree * growth).where(is_chosen, result)
    return result


also_in_place("aten::pow_.Tensor", "aten::pow.Tensor_Tensor", when=_may_be_wrong)
also_in_place("aten::float_power_.Tensor", "aten::float_power.Tensor_Tensor", when=_may_be_wrong)
take_apart("aten::float_power.Tensor_Tensor", when=_may_be_wrong)


def _is_zero_or_complex(base: complex, y: Tensor) -> bool:
    return (base == 0 or isinstance(base, complex)) and is_followed(y)


@derivatives_of("aten::pow.Scalar", "aten::float_power.Scalar", when=_is_zero_or_complex)
def power_of_number(value: Tensor, base: complex, exponent: Tensor) -> Tensor:
    return torch.pow(torch.full_like(widened(value), base), exponent)


@precedes(
    "aten::pow.Tensor_Scalar",
    when=lambda x, y: isinstance(y, complex) and x.is_floating_point() and in_forward_mode(x),
)
def complex_power(stock: Stock, x: Tensor, exponent: complex) -> Tensor:
    return stock(x.to(torch.result_type(x, exponent)), exponent)
