"""Determinants, whose forward formulas take the LU factors for constants."""

from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import precedes
from batch_rules.rules.derivatives.orders import (
    REVERSE,
    can_divide_by,
    everywhere,
    is_tangent_differentiated,
    modes,
)
from batch_rules.rules.derivatives.surrogates import (
    Stock,
    constant,
    derivatives_of,
    repaired,
    take_apart,
)

# The size of the block that is expanded by cofactors. Where the rank falls short by more, the
# derivatives up to this order vanish.
_EXPANDED = 3


def _pivots(A: Tensor) -> Tensor:
    return torch.linalg.lu_factor_ex(A).LU.diagonal(0, -2, -1)


def _logarithm_of_growth(pivots: Tensor) -> Tensor:
    """Zero, with the derivatives of the determinant's logarithm."""
    return (pivots / pivots.detach()).log().sum(-1)


@derivatives_of(
    "aten::linalg_slogdet",
    when=lambda A: A.numel() and is_tangent_differentiated(A),
    fixed_in=(2, 15),
)
def slogdet(value: tuple[Tensor, Tensor], A: Tensor) -> tuple[Tensor, Tensor]:
    change = _logarithm_of_growth(_pivots(A))
    sign = value[0] * (1j * change.imag).exp() if A.is_complex() else value[0]
    return sign, change.real


take_apart("aten::slogdet", "aten::logdet", when=is_tangent_differentiated)


def _may_be_wrong(A: Tensor) -> bool:
    """One `grad` has a formula for singular matrices. Plain autograd and forward mode have none."""
    taken = modes(A)
    return bool(taken and A.numel()) and (taken != [REVERSE] or internals.is_tracked(A))


@precedes("aten::linalg_det", "aten::det", when=_may_be_wrong)
def det(stock: Stock, A: Tensor) -> Tensor:
    if len(modes(A)) > 1:
        return repaired(constant(stock, A), _det_of_any_rank, A)
    if not A.is_cpu:  # to look for a singular matrix would make the host wait
        return repaired(constant(stock, A), lambda _, A: stock(A + constant(_off_singular, A)), A)
    try:
        value = stock(A)
    except torch.linalg.LinAlgError:  # the tangent of a singular matrix, in later releases
        return repaired(constant(stock, A), _det_of_any_rank, A)
    if everywhere(lambda: value != 0):
        return value
    return repaired(value.detach(), _det_of_any_rank, A)


def _off_singular(A: Tensor) -> Tensor:
    """A change of a few ulps that leaves no pivot zero. It is zero for a regular matrix."""
    LU, order, _ = torch.linalg.lu_factor_ex(A)
    P, L, U = torch.lu_unpack(LU, order)
    size = U.abs().amax((-2, -1))[..., None]
    ulps = 4 * A.shape[-1] * torch.finfo(A.dtype).eps * size.where(size > 0, 1)
    change = P @ (L * ulps.where(U.diagonal(0, -2, -1) == 0, 0)[..., None, :])
    return change.where(change.isfinite(), 0)


def _det_of_any_rank(value: Tensor, A: Tensor) -> Tensor:
    if A.shape[-1] <= _EXPANDED:
        return _by_cofactors(A)
    pivots = _pivots(A)
    if can_divide_by(pivots, pivots, len(modes(A))):
        return value * _logarithm_of_growth(pivots).exp()
    return _by_blocks(A)


def _by_blocks(A: Tensor) -> Tensor:
    """In the bases of a constant SVD, only the large singular values need to be divided by."""
    large = A.shape[-1] - _EXPANDED
    U, S, Vh = constant(lambda A: torch.linalg.svd(A.where(A.isfinite(), 0)), A)
    # The determinant is linear in each row, so dividing by `scale` only moves a factor out.
    scale = S[..., :large]
    change = U.mH @ (A - A.detach()) @ Vh.mH
    top = change[..., :large, :] / scale.where(scale > 0, 1)[..., None]
    corner = top[..., :large] + torch.eye(large, dtype=A.dtype, device=A.device)
    bottom = change[..., large:, :]
    eliminated = bottom[..., :large] @ torch.linalg.inv_ex(corner).inverse @ top[..., large:]
    complement = S[..., large:].diag_embed() + bottom[..., large:] - eliminated
    factor = constant(lambda: torch.linalg.det(U @ Vh) * scale.prod(-1))
    return factor * _logarithm_of_growth(_pivots(corner)).exp() * _by_cofactors(complement)


def _by_cofactors(A: Tensor) -> Tensor:
    """For a matrix of up to three rows. It divides by nothing."""
    rows: Any = A.unbind(-2)
    if len(rows) == 3:
        return (rows[0] * torch.linalg.cross(rows[1], rows[2])).sum(-1)
    if len(rows) == 2:
        return rows[0][..., 0] * rows[1][..., 1] - rows[0][..., 1] * rows[1][..., 0]
    return A[..., 0, 0]
