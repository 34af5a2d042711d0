"""Ops whose derivative formulas are wrong beyond one backward pass, written with sound ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import precedes
from batch_rules.shapes import MEAN, NONE, aten, is_beyond_one_backward

Stock = Callable[..., Any]


def _in_forward_mode(*_: Any) -> bool:
    return "forward" in internals.derivative_modes()


def _at_higher_order(*args: Any) -> bool:
    """Also where plain autograd, outside the transforms, may differentiate once more."""
    modes = internals.derivative_modes()
    return len(modes) > 1 or (bool(modes) and internals.is_tracked(*args))


def _in_forward_mode_at_higher_order(*args: Any) -> bool:
    return _in_forward_mode() and _at_higher_order(*args)


def _is_beyond_two_backwards(*args: Any) -> bool:
    """One backward pass over another is right already, and so keeps the fused kernels."""
    order = len(internals.derivative_modes()) + internals.is_tracked(*args)
    return order > 2 or _in_forward_mode_at_higher_order(*args)


def _standardised(x: Tensor, over: list[int], eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(over, keepdim=True)
    return centred * (centred.square().mean(over, keepdim=True) + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


@precedes("aten::layer_norm", when=_is_beyond_two_backwards)
def layer_norm(
    stock: Stock,
    x: Tensor,
    normalized_shape: list[int],
    weight: Any,
    bias: Any,
    eps: float,
    *_: Any,
) -> Tensor:
    """torch's formulas take the saved mean and rstd for constants."""
    y = _standardised(x, list(range(-len(normalized_shape), 0)), eps)
    return _affine(y, weight, bias, normalized_shape).to(x.dtype)


def normalised_per_channel(name: str, first_dims: list[int]) -> None:
    @precedes(name, when=lambda *args: args[5] and _is_beyond_two_backwards(*args))
    def rule(stock: Stock, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        *running, _, _, eps, _ = rest
        if any(statistic is not None for statistic in running):
            stock(x.detach(), None, None, *rest)  # which updates them
        y = _standardised(x, [*first_dims, *range(2, x.dim())], eps)
        return _affine(y, weight, bias, [-1] + [1] * (x.dim() - 2)).to(x.dtype)


normalised_per_channel("aten::batch_norm", [0])
normalised_per_channel("aten::instance_norm", [])


@precedes(
    "aten::_weight_norm", avoids=[f"aten::_weight_norm_interface{x}" for x in ("", "_backward")]
)
def weight_norm(stock: Stock, v: Tensor, g: Tensor, dim: int) -> Tensor:
    """The fused kernel has no batching rule, and its second derivative is wrong."""
    is_needed = internals.is_under_vmap() or is_beyond_one_backward() or _at_higher_order(v, g)
    if not is_needed or v.is_complex() or v.itemsize < 4:  # squares overflow half precision
        return stock(v, g, dim)
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    lengths = v.square().sum(others, keepdim=dim != -1).sqrt() if others else v.abs()
    return v.contiguous() * (g / lengths)


@precedes("aten::mse_loss", when=_in_forward_mode_at_higher_order)
def mse_loss(stock: Stock, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """The forward formula of its backward writes into a tensor of zeros that is immutable."""
    losses = (x - target).square()
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@precedes("aten::triangular_solve", when=_in_forward_mode)
def triangular_solve(
    stock: Stock, b: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Tensor, Tensor]:
    """torch's tangent reads the triangle that the op ignores."""
    matrix, is_upper = (A.mT, not upper) if transpose else (A, upper)
    x = torch.linalg.solve_triangular(matrix, b, upper=is_upper, unitriangular=unitriangular)
    return x, A.expand(*x.shape[:-2], -1, -1).clone()


@precedes("aten::linalg_solve", when=_in_forward_mode_at_higher_order)
def solve(stock: Stock, A: Tensor, B: Tensor, left: bool) -> Tensor:
    """torch's tangent takes the LU factors for constants."""
    holds_vectors = B.dim() == 1 or B.shape == A.shape[:-1]
    factors = torch.linalg.lu_factor(A)
    X = torch.linalg.lu_solve(*factors, B[..., None] if holds_vectors else B, left=left)
    return X.squeeze(-1) if holds_vectors else X


@precedes("aten::linalg_tensorsolve", when=_in_forward_mode_at_higher_order)
def tensorsolve(stock: Stock, *args: Any) -> Tensor:
    """Taken apart here, so that its call of `solve` meets the rule above."""
    return internals.run_composite(aten.linalg_tensorsolve.default, *args)


def _is_regular_at_higher_order(A: Tensor) -> bool:
    """The derivatives of a factorisation divide by its pivots."""
    if not (_is_beyond_two_backwards(A) and A.numel() and not A.is_complex()):
        return False
    return internals.holds(lambda: torch.linalg.lu_factor_ex(A.detach())[2] == 0)


def _sign_and_pivots(A: Tensor) -> tuple[Tensor, Tensor]:
    pivots = torch.linalg.lu_factor(A)[0].diagonal(0, -2, -1)
    return aten._linalg_slogdet(A.detach())[0], pivots.abs()


@precedes("aten::linalg_slogdet", "aten::slogdet", when=_is_regular_at_higher_order)
def slogdet(stock: Stock, A: Tensor) -> tuple[Tensor, Tensor]:
    sign, pivots = _sign_and_pivots(A)
    return sign, pivots.log().sum(-1)


@precedes("aten::linalg_det", "aten::det", when=_is_regular_at_higher_order)
def det(stock: Stock, A: Tensor) -> Tensor:
    sign, pivots = _sign_and_pivots(A)
    return sign * pivots.log().sum(-1).exp()


@precedes("aten::logdet", when=_is_regular_at_higher_order)
def logdet(stock: Stock, A: Tensor) -> Tensor:
    sign, magnitude = slogdet(stock, A)
    return magnitude.where(sign > 0, torch.nan)
