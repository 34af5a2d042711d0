"""Linear systems, and products of Householder reflectors."""

from typing import Any

import torch
from torch import Tensor

from batch_rules.precision import widest
from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import (
    in_forward_mode,
    is_tangent_differentiated,
)
from batch_rules.rules.derivatives.surrogates import (
    Stock,
    constant,
    derivatives_of,
    repaired,
    take_apart,
)


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _are_factors_needed(A: Tensor, *_: Any) -> bool:
    return is_followed(A) and is_tangent_differentiated(A, *_)


@derivatives_of(
    "aten::linalg_solve", "aten::linalg_solve_ex", when=_are_factors_needed, fixed_in=(2, 15)
)
def solve(_: Any, A: Tensor, B: Tensor, left: bool, *rest: Any) -> Tensor:
    """torch's tangent takes the LU factors for constants."""
    inverse = torch.linalg.inv_ex(A).inverse
    if B.dim() == 1 or B.shape == A.shape[:-1]:
        return (inverse @ B[..., None]).squeeze(-1)
    return inverse @ B if left else B @ inverse


take_apart("aten::linalg_tensorsolve", when=_are_factors_needed)


@precedes(
    "aten::triangular_solve",
    when=lambda b, A, *_: A.layout is torch.strided and in_forward_mode(b, A),
    fixed_in=(2, 16),
)
def triangular_solve(
    stock: Stock, b: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Tensor, Tensor]:
    """torch's tangent reads the triangle that the op ignores, and does not broadcast."""
    matrix, is_upper = (A.mT, not upper) if transpose else (A, upper)
    x = torch.linalg.solve_triangular(matrix, b, upper=is_upper, unitriangular=unitriangular)
    return x, A.expand(*x.shape[:-2], -1, -1).clone()


@precedes("aten::cholesky_inverse", when=lambda L, _: L.dim() > 1 and is_followed(L))
def cholesky_inverse(stock: Stock, L: Tensor, upper: bool) -> Tensor:
    """torch's tangent is wrong, and its gradient reaches the triangle that the op ignores."""
    if in_forward_mode(L):
        return repaired(constant(stock, L, upper), _inverse_from_factor, L, upper)
    return stock(L.triu() if upper else L.tril(), upper)


def _inverse_from_factor(_: Tensor, L: Tensor, upper: bool) -> Tensor:
    inverse = torch.linalg.solve_triangular(L, _identity(L.shape[-1], L), upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def _reflectors(packed: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """V and W such that the product of the reflectors is I - V W.

    torch's formulas invert each reflector instead, which fails where one is singular.
    """
    rows, count = packed.shape[-2], tau.shape[-1]
    units = torch.eye(rows, count, dtype=packed.dtype, device=packed.device)
    V = packed[..., :count].tril(-1) + units
    scaled = tau[..., None] * V.mH
    overlaps = (scaled @ V).triu(1)
    return V, torch.linalg.solve_triangular(overlaps, scaled, upper=True, unitriangular=True)


def _are_reflectors_followed(packed: Tensor, tau: Tensor, *rest: Any) -> bool:
    return is_followed(packed, tau)


@derivatives_of("aten::linalg_householder_product", when=_are_reflectors_followed)
def householder_product(_: Tensor, packed: Tensor, tau: Tensor) -> Tensor:
    V, W = _reflectors(packed, tau)
    return -V @ W[..., : packed.shape[-1]]


take_apart("aten::orgqr", when=_are_reflectors_followed)


@derivatives_of("aten::ormqr", when=_are_reflectors_followed)
def ormqr(
    _: Tensor, packed: Tensor, input2: Tensor, input3: Tensor, left: bool, transpose: bool
) -> Tensor:
    if packed.dtype is torch.float32:  # a backward pass under autocast would lower the products
        packed, input2, input3 = map(widest, (packed, input2, input3))
    V, W = _reflectors(packed, input2)
    if transpose:
        V, W = W.mH, V.mH
    return input3 - (V @ (W @ input3) if left else input3 @ V @ W)
