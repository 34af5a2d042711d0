"""Linear algebra, which takes leading batch dims already."""

from collections.abc import Callable
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import batches, decomposes, wraps
from batch_rules.shapes import aligned, aten, eager, with_rank


@batches("aten::linalg_lu")
def lu(A: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    P, L, U = torch.linalg.lu(A, pivot=pivot)
    return P if pivot else P[None], L, U  # without pivoting, P is one empty vector


@batches("aten::ormqr")
def ormqr(*args: Any) -> Tensor:
    return aten.ormqr(*args)


def solve_from_factors(name: str, repairs: bool, **options: Any) -> None:
    op = eager(name)

    @batches(name, repairs=repairs, **options)
    def rule(factors: Tensor, pivots: Tensor, B: Tensor, *options: bool) -> Tensor:
        factors, B = aligned(factors, B)
        matrices = torch.broadcast_shapes(factors.shape[:-2], B.shape[:-2])
        factors = _restrided(factors.expand(*matrices, -1, -1).mT).mT
        pivots = _restrided(with_rank(pivots, B.dim() - 1).expand(*matrices, -1))
        return op(factors, pivots, B, *options)


def _is_not_one_shared_matrix(factors: Tensor, pivots: Tensor, B: Tensor, *_: bool) -> bool:
    """That case torch gets right, and without a copy of the matrix for every lane."""
    is_shared = not any(internals.peel(x)[1] for x in (factors, pivots))
    return not (is_shared and factors.dim() == B.dim() == pivots.dim() + 1 == 2)


def _restrided(x: Tensor) -> Tensor:
    """The kernels trust the strides of dims of size 1, which `contiguous` leaves as they are."""
    return x.clone(memory_format=torch.contiguous_format)


solve_from_factors("aten::linalg_ldl_solve", repairs=False)
solve_from_factors("aten::linalg_lu_solve", repairs=True, when=_is_not_one_shared_matrix)


@batches("aten::_linalg_solve_ex", repairs=True, broadcasts=True)
def solve(A: Tensor, B: Tensor, left: bool, check_errors: bool) -> tuple[Tensor, ...]:
    """Whether B holds vectors must be told from a lane's shapes, not the batch's."""
    holds_vectors = B.dim() == 2 or B.shape[1:] == A.shape[1:-1]
    operands = aligned(A, B[..., None] if holds_vectors else B)
    X, LU, pivots, info = aten._linalg_solve_ex(*operands, left=left, check_errors=check_errors)
    return (
        X.squeeze(-1) if holds_vectors else X,
        LU.reshape(A.shape),
        pivots.reshape(A.shape[:-1]),
        info.reshape(A.shape[:-2]),
    )


@wraps("aten::linalg_lstsq")
def lstsq(stock: Callable[..., Any], x: Tensor, b: Tensor, *options: Any) -> Any:
    """If `b` has the lower rank, torch's rule confuses a batch of vectors and a shared matrix."""
    if b.shape != x.shape[:-1]:
        return stock(x, b[None] if x.dim() - 1 == b.dim() > 1 else b, *options)
    solution, *rest = stock(x, b[..., None], *options)
    return solution.squeeze(-1), *rest


@wraps("aten::linalg_pinv.atol_rtol_tensor")
def pinv(stock: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    """For an empty matrix, torch's rule takes a result without lanes for a batch."""
    return stock(x, *options) if x.numel() else x.mT.clone()


def matrix_rank(name: str) -> None:
    """torch's decomposition cannot write the lanes of a tolerance to the rank of one matrix."""
    op = eager(name)

    @batches(name, repairs=True)
    def rule(x: Tensor, *rest: Any) -> Tensor:
        *tolerances, hermitian = rest
        rank = max(x.dim() - 2, *(1 if t is None else t.dim() for t in tolerances))
        tolerances = [t if t is None else with_rank(t, rank) for t in tolerances]
        return op(with_rank(x, rank + 2), *tolerances, hermitian)


matrix_rank("aten::linalg_matrix_rank.atol_rtol_tensor")
matrix_rank("aten::linalg_matrix_rank.tol_tensor")


@decomposes("aten::_trilinear")
def trilinear(i1: Tensor, i2: Tensor, i3: Tensor, *dims: Any) -> Tensor:
    *missing, summed, _ = dims
    rank = i1.dim() + len(missing[0])

    def letters_but(left_out: list[int]) -> str:
        return "".join(
            ascii_letters[d] for d in range(rank) if d not in [i % rank for i in left_out]
        )

    return torch.einsum(f"{','.join(map(letters_but, missing))}->{letters_but(summed)}", i1, i2, i3)
