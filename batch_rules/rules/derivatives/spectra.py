"""Eigenvalues, the nuclear norm and `pinv`, by perturbation of a constant decomposition.

The perturbation is zero but has the input's derivatives. Each step of an iteration in it makes
one more order exact.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.precision import widest
from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.orders import (
    at_higher_order,
    can_divide_by,
    everywhere,
    is_tangent_differentiated,
    is_tangent_reversed,
    modes,
)
from batch_rules.rules.derivatives.surrogates import Stock, constant, repaired, take_apart


def _steps(A: Tensor) -> int:
    """Plain autograd may come back more than once, so it gets two steps to spare."""
    return len(modes(A)) + 2 * internals.is_tracked(A)


def _diagonal(A: Tensor) -> Tensor:
    return A.diagonal(0, -2, -1)


def _gaps(values: Tensor) -> Tensor:
    """With ones on the diagonal, where torch's forward formula divides by zero."""
    identity = torch.eye(values.shape[-1], dtype=values.dtype, device=values.device)
    return values[..., None, :] - values[..., None] + identity


def _perturbed(
    values: Tensor, vectors: Tensor, change: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """`change` is that of the matrix, in the basis of the eigenvectors."""
    weights = _gaps(values).reciprocal()
    weights = weights.triu(1) + weights.tril(-1)
    coupling, mixing = change, change * weights
    for _ in range(steps - 1):
        coupling = change + change @ mixing
        mixing = (coupling - mixing * _diagonal(coupling)[..., None, :]) * weights
    moved = vectors + vectors @ mixing
    return _diagonal(coupling), moved * (moved * moved.conj()).real.sum(-2, keepdim=True).rsqrt()


def _hermitian_pairs(pairs: tuple[Tensor, Tensor], A: Tensor) -> tuple[Tensor, Tensor]:
    change = pairs[1].mH @ (A - A.detach()) @ pairs[1]
    values, vectors = _perturbed(*pairs, (change + change.mH) / 2, _steps(A))
    return values.real, vectors


def _general_pairs(pairs: tuple[Tensor, Tensor], A: Tensor) -> tuple[Tensor, Tensor]:
    basis = pairs[1]
    change = torch.linalg.inv_ex(basis).inverse @ (A - A.detach()).to(basis.dtype) @ basis
    return _perturbed(*pairs, change, _steps(A))


def _pairs(decompose: Stock, surrogate: Stock, A: Tensor, *rest: Any) -> Any:
    """None if eigenvalues may coincide, where they have no second derivative."""
    pairs = constant(decompose, A, *rest)
    if not everywhere(lambda: _gaps(pairs[0]) != 0, may_wait=True):
        return None
    return repaired(tuple(pairs), surrogate, A)


@precedes("aten::linalg_eigh", when=is_tangent_reversed)
def eigh(stock: Stock, A: Tensor, UPLO: str) -> Any:
    return _pairs(stock, _hermitian_pairs, A, UPLO) or stock(A, UPLO)


@precedes("aten::linalg_eigvalsh", when=is_tangent_reversed)
def eigvalsh(stock: Stock, A: Tensor, UPLO: str) -> Tensor:
    return torch.linalg.eigh(A, UPLO)[0]


@precedes("aten::linalg_eig", when=is_tangent_differentiated)
def eig(stock: Stock, A: Tensor) -> Any:
    return _pairs(stock, _general_pairs, A) or stock(A)


@precedes("aten::linalg_eigvals", when=is_tangent_differentiated)
def eigvals(stock: Stock, A: Tensor) -> Tensor:
    return torch.linalg.eig(A)[0]


def _is_nuclear_at_higher_order(A: Tensor, ord: str, *_: Any) -> bool:
    return ord == "nuc" and A.numel() > 0 and at_higher_order(A)


def _may_have_repeated_values(A: Tensor, ord: str, dim: list[int], *_: Any) -> bool:
    if not _is_nuclear_at_higher_order(A, ord):
        return False
    if A.is_complex():  # torch's formula checks the phases, which it cannot under vmap
        return True
    S = constant(lambda A: torch.linalg.svdvals(A.movedim(dim, (-2, -1))), A)
    return not can_divide_by(S[..., :-1] - S[..., 1:], S, len(modes(A)))


@precedes("aten::linalg_matrix_norm.str_ord", when=_may_have_repeated_values)
def nuclear_norm(stock: Stock, A: Tensor, *options: Any) -> Tensor:
    """torch differentiates the singular vectors, which have no derivative where values repeat."""
    return repaired(constant(stock, A, *options), _trace_of_root, A, options[1])


def _trace_of_root(value: Tensor, A: Tensor, dims: list[int]) -> Tensor:
    """The root of A^H A changes by the X that solves S X + X S = (change of A^H A) - X X."""
    # Each order divides by the least singular value, which would leave float32 no digit.
    A = widest(A.movedim(dims, (-2, -1)))
    A = A if A.shape[-2] >= A.shape[-1] else A.mH
    U, S, Vh = constant(torch.linalg.svd, A, False)
    sums = S[..., None] + S[..., None, :]
    weights = sums.reciprocal().where(sums > 0, 0)
    change = (A - A.detach()) @ Vh.mH
    half = (S[..., None] * weights).where(sums > 0, 0.5) * (U.mH @ change)
    root = linear = half + half.mH
    quadratic = change.mH @ change
    for _ in range(_steps(A) - 1):
        root = linear + (quadratic - root @ root) * weights
    return _diagonal(root).real.sum(-1).reshape(value.shape)


take_apart("aten::linalg_norm.ord_str", when=_is_nuclear_at_higher_order)
take_apart("aten::nuclear_norm", "aten::nuclear_norm.dim", when=at_higher_order)


def _has_tolerance(A: Tensor, atol: Any, rtol: Any, hermitian: bool) -> bool:
    """Whether it may cut off more than rounding errors, which the default does not."""
    if not (is_followed(A) and A.dim() > 1 and A.numel() and internals.can_read_values()):
        return False
    return atol is not None or isinstance(rtol, Tensor) or (rtol or 0) > _rounding(A)


def _rounding(A: Tensor) -> float:
    return 4 * max(A.shape[-2:]) * torch.finfo(A.dtype).eps


@precedes(
    "aten::linalg_pinv.atol_rtol_tensor", "aten::linalg_pinv.atol_rtol_float", when=_has_tolerance
)
def pinv(stock: Stock, A: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    """torch's formulas hold only if the singular values that were cut off are zero."""
    value = stock(A, atol, rtol, hermitian)
    holds = partial(everywhere, may_wait=True)
    is_whole = holds(lambda: _rank(A, value) == min(A.shape[-2:]))
    if is_whole or holds(lambda: _has_cut_off_only_zeros(A, value)):
        return value
    if hermitian and not holds(lambda: A.isclose(A.mH)):
        return value  # the op has read another matrix
    return repaired(value.detach(), _truncated_inverse, A)


def _has_cut_off_only_zeros(A: Tensor, inverse: Tensor) -> Tensor:
    lost = torch.linalg.matrix_norm(A - A @ inverse @ A)
    return ~(lost > _rounding(A) * torch.linalg.matrix_norm(A))


def _rank(A: Tensor, inverse: Tensor) -> Tensor:
    return (A * inverse.mT).real.sum((-2, -1)).round()


def _truncated_inverse(value: Tensor, A: Tensor) -> Tensor:
    """It inverts A on the span of the kept singular vectors, which tilts towards the others."""
    if A.shape[-2] < A.shape[-1]:
        return _truncated_inverse(value.mH, A.mH).mH
    U, S, Vh = constant(torch.linalg.svd, A, False)
    is_kept = torch.arange(S.shape[-1], device=A.device) < constant(_rank, A, value)[..., None]
    gaps = S.square()[..., None, :] - S.square()[..., None]
    weights = gaps.reciprocal().where(is_kept[..., None, :] & ~is_kept[..., None] & (gaps > 0), 0)
    change = (A - A.detach()) @ Vh.mH
    half = S[..., None] * (U.mH @ change)
    of_square = half + half.mH + change.mH @ change
    tilt = of_square * weights
    for _ in range(_steps(A) - 1):
        coupling = of_square + of_square @ tilt
        tilt = (coupling - tilt @ coupling) * weights
    # In these units the images of the basis are orthonormal, so that no digits are lost.
    units = S.reciprocal().where(is_kept, 0)
    basis = Vh.mH @ (units.diag_embed() + tilt * units[..., None, :])
    images = A @ basis
    overlaps = images.mH @ images + (~is_kept).to(A.dtype).diag_embed()
    return basis @ torch.linalg.inv_ex(overlaps).inverse @ images.mH


take_apart(
    "aten::linalg_pinv",
    "aten::linalg_pinv.rcond_tensor",
    "aten::pinverse",
    when=lambda A, rcond, *_: _has_tolerance(A, None, rcond, False),
)
