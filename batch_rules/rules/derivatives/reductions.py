"""Variances, and ops that divide by a length or a sum which may be zero."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import (
    at_higher_order,
    everywhere,
    is_tangent_differentiated,
    is_tangent_reversed,
    modes,
)
from batch_rules.rules.derivatives.surrogates import (
    Stock,
    constant,
    derivatives_of,
    repaired,
    take_apart,
    widened,
)


def root(square: Tensor) -> Tensor:
    """At zero all its derivatives are zero, as torch has it for the first of `std`."""
    is_zero = square == 0
    return square.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _has_empty_dims(x: Tensor, dim: Any, *_: Any) -> bool:
    return dim == [] and is_followed(x)


@precedes("aten::var.correction", "aten::var_mean.correction", when=_has_empty_dims)
def var(stock: Stock, x: Tensor, dim: list[int], *rest: Any) -> Any:
    """An empty list means every dim to the op, but no dim to its formulas."""
    return stock(x, None, *rest)


take_apart("aten::var.dim", "aten::var_mean.dim", when=_has_empty_dims)


def _is_std_suspect(x: Tensor, dim: Any, *_: Any) -> bool:
    return _has_empty_dims(x, dim) or at_higher_order(x)


@precedes("aten::std.correction", "aten::std_mean.correction", when=_is_std_suspect)
def std(stock: Stock, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    """torch's formulas also divide by a result of zero, and then mask the quotient in place."""
    args = x, dim or None, correction, keepdim
    if not at_higher_order(x):
        return stock(*args)
    if is_tangent_reversed(x):
        return repaired(constant(stock, *args), _root_of_variance, *args)
    value = stock(*args)
    if everywhere(lambda: (value if isinstance(value, Tensor) else value[0]) != 0):
        return value
    return repaired(constant(stock, *args), _root_of_variance, *args)


def _root_of_variance(value: Any, x: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    deviation = root(x.var(dim, correction=correction, keepdim=keepdim))
    return deviation if isinstance(value, Tensor) else (deviation, x.mean(dim, keepdim))


take_apart("aten::std.dim", "aten::std_mean.dim", when=_is_std_suspect)
take_apart("aten::std", "aten::std_mean", when=at_higher_order)


def _may_be_clamped(x1: Tensor, x2: Tensor, dim: int, eps: float) -> bool:
    order = len(modes(x1, x2))
    if order == 0 or order > 2:  # at the third order, the formulas of the norm raise
        return order > 0

    def is_long(x: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=dim)
        return (lengths > eps) | (lengths == 0) if order == 1 else lengths > eps

    rank = max(x1.dim(), x2.dim())  # broadcasting can only lengthen a vector
    return not all(everywhere(partial(is_long, x[(None,) * (rank - x.dim())])) for x in (x1, x2))


@derivatives_of("aten::cosine_similarity", when=_may_be_clamped)
def cosine_similarity(value: Tensor, x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    """torch clamps the lengths unseen by autograd, which differentiates them as if it had not."""

    def direction(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(value.dtype, torch.float32))
        return x / root(x.square().sum(dim, keepdim=True)).clamp_min(eps)

    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (direction(x1) * direction(x2)).sum(dim)


def _is_norm_suspect(x: Tensor, ord: float | None, *_: Any) -> bool:
    taken = modes(x)
    if not x.numel():
        return len(taken) > 1
    return ord in (None, 2) and len(taken) > 2 and is_tangent_reversed(x)


@derivatives_of("aten::linalg_vector_norm", when=_is_norm_suspect)
def vector_norm(value: Tensor, x: Tensor, ord: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    """Its formulas mask in place what a third derivative needs, and give NaN for no entries."""
    squares = (x * x.conj()).real.to(widened(value).dtype)
    return root(squares.sum(dim, keepdim))


take_apart("aten::linalg_norm", when=_is_norm_suspect)


@derivatives_of("aten::_safe_softmax", when=lambda x, *_: is_tangent_differentiated(x))
def safe_softmax(value: Tensor, x: Tensor, dim: int, dtype: Any) -> Tensor:
    """The tangent of a row that is masked throughout is NaN before it is set to zero."""
    is_masked = x.isneginf().all(dim, keepdim=True)
    wide = torch.promote_types(value.dtype, torch.float32)
    return x.masked_fill(is_masked, 0).softmax(dim, wide).masked_fill(is_masked, 0)
