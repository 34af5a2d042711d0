"""Linear algebra, which takes leading batch dims already."""

from collections.abc import Callable
from functools import partial
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
    LARGE,
    has_lanes,
    is_shared,
    lane_dim,
    shares_much,
    trains_much_that_is_shared,
    unless,
)
from batch_rules.precision import widest
from batch_rules.registry import batches, decomposes, wraps
from batch_rules.shapes import aligned, aten, with_rank


@batches("aten::linalg_lu")
def lu(A: Tensor, pivot: bool) -> tuple[Tensor, ...]:
    P, L, U = torch.linalg.lu(A, pivot=pivot)
    return P if pivot else P[None], L, U  # without pivoting, P is one empty vector


def _side_by_side(apply: Callable[[Tensor], Tensor], batch: Tensor, dim: int) -> Tensor:
    """For an op that treats each row (`dim` -2) or column (-1) alone: lanes add more of them."""
    joined = batch.movedim(0, dim - 1).flatten(dim - 1, dim)
    return apply(joined).unflatten(dim, (len(batch), batch.shape[dim])).movedim(dim - 1, 0)


def _for_every_lane(*batches: Tensor) -> list[Tensor]:
    lanes = max(map(len, batches))
    return [x.expand(lanes, *x.shape[1:]) for x in batches]


@batches(
    "aten::ormqr", broadcasts=True, loops_when=lambda a, tau, *_: shares_much(a) and has_lanes(tau)
)
def ormqr(
    reflectors: Tensor, input2: Tensor, input3: Tensor, left: bool, transpose: bool
) -> Tensor:
    if len(reflectors) == len(input2) == 1:
        apply = partial(torch.ormqr, reflectors[0], input2[0], left=left, transpose=transpose)
        return _side_by_side(apply, input3, -1 if left else -2)
    return aten.ormqr(*_for_every_lane(reflectors, input2, input3), left, transpose)


def _with_matching_batches(factors: Tensor, pivots: Tensor, B: Tensor) -> tuple[Tensor, ...]:
    """The kernels trust the strides of dims of size 1, which `contiguous` leaves as they are."""
    factors, pivots = _for_every_lane(factors, pivots)
    factors, B = aligned(factors, B)
    factors = factors.mT.clone(memory_format=torch.contiguous_format).mT
    return factors, with_rank(pivots, B.dim() - 1).clone(memory_format=torch.contiguous_format), B


@batches(
    "aten::linalg_ldl_solve",
    broadcasts=True,
    loops_when=lambda LD, pivots, *_: shares_much(LD) and not is_shared(pivots),
)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, hermitian: bool) -> Tensor:
    solve = partial(torch.linalg.ldl_solve, hermitian=hermitian)
    if len(LD) == len(pivots) == 1:
        return _side_by_side(partial(solve, LD[0], pivots[0]), B, -1)
    LD, pivots, B = _with_matching_batches(LD, pivots, B)
    matrices = torch.broadcast_shapes(LD.shape[:-2], B.shape[:-2])
    return solve(LD.expand(*matrices, -1, -1), pivots.expand(*matrices, -1).contiguous(), B)


def _has_plain_factors(LU: Tensor, pivots: Tensor, B: Tensor, *_: bool) -> bool:
    """Such calls torch gets right, and without a copy of a shared matrix for every lane."""
    is_paired = lane_dim(LU) == lane_dim(pivots) and lane_dim(LU) in (0, None)
    return is_paired and LU.dim() == B.dim() == pivots.dim() + 1 > 1 and 1 not in LU.shape[:-2]


@batches(
    "aten::linalg_lu_solve",
    repairs=True,
    broadcasts=True,
    when=unless(_has_plain_factors),
    loops_when=lambda LU, pivots, *_: shares_much(LU) and not is_shared(pivots),
)
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, left: bool, adjoint: bool) -> Tensor:
    solve = partial(torch.linalg.lu_solve, left=left, adjoint=adjoint)
    if len(LU) == len(pivots) == 1:
        return _side_by_side(partial(solve, LU[0], pivots[0]), B, -1 if left else -2)
    return solve(*_with_matching_batches(LU, pivots, B))


@wraps("aten::lu_unpack", when=lambda *args: not all(args[2:]))
def lu_unpack(stock: Callable[..., tuple], LU: Tensor, LU_pivots: Tensor, *wanted: bool) -> tuple:
    """A part that is not asked for is one empty vector, which torch's rule takes for a batch."""
    unpack_data, unpack_pivots = wanted
    nothing = torch.empty(0, dtype=LU.dtype, device=LU.device)
    P = stock(LU, LU_pivots, True, True)[0] if unpack_pivots else nothing
    if not unpack_data:
        return P, nothing.clone(), nothing.clone()
    rank = min(LU.shape[-2:])
    ones = torch.eye(LU.shape[-2], rank, dtype=LU.dtype, device=LU.device)
    return P, LU[..., :rank].tril(-1) + ones, LU[..., :rank, :].triu()


def _solves_for_paired_matrices(A: Tensor, B: Tensor, left: bool, _: bool) -> bool:
    is_paired = A.dim() == B.dim() > 1 and A.shape[:-2] == B.shape[:-2]
    return is_paired and lane_dim(A) == lane_dim(B) == 0 and B.shape[-2] == A.shape[-1] and left


@batches(
    "aten::_linalg_solve_ex",
    repairs=True,
    broadcasts=True,
    when=unless(_solves_for_paired_matrices),
    skips_probe=lambda A, B, left, _: left and A.dim() > 1 and B.dim() > 0,  # it would factor twice
)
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


@wraps("aten::linalg_lstsq", when=unless(lambda x, b, *_: x.dim() == b.dim() > 1))
def lstsq(stock: Callable[..., Any], x: Tensor, b: Tensor, *options: Any) -> Any:
    """If `b` has the lower rank, torch's rule confuses a batch of vectors and a shared matrix."""
    if b.shape != x.shape[:-1]:
        return stock(x, b[None] if x.dim() - 1 == b.dim() > 1 else b, *options)
    solution, *rest = stock(x, b[..., None], *options)
    return solution.squeeze(-1), *rest


@wraps("aten::linalg_pinv.atol_rtol_tensor", when=unless(lambda x, *_: x.numel() > 0))
def pinv(stock: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    """For an empty matrix, torch's rule takes a result without lanes for a batch."""
    return stock(x, *options) if x.numel() else x.mT.clone()


def _has_lanes_beyond_the_matrix(x: Tensor, *rest: Any) -> bool:
    """torch's decomposition cannot write the lanes of a tolerance to the rank of one matrix."""
    tolerances = (each for each in rest if isinstance(each, Tensor))
    return any(not internals.lane_levels(t) <= internals.lane_levels(x) for t in tolerances)


@decomposes(
    "aten::linalg_matrix_rank.atol_rtol_tensor", repairs=True, when=_has_lanes_beyond_the_matrix
)
def matrix_rank(x: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Tensor:
    if not x.numel():
        return torch.zeros(x.shape[:-2], dtype=torch.long, device=x.device)
    sizes = torch.linalg.eigvalsh(x).abs() if hermitian else torch.linalg.svdvals(x)
    if rtol is None:  # its default applies only where `atol` is not positive
        assert atol is not None
        rtol = widest(~(atol > 0)) * (torch.finfo(sizes.dtype).eps * max(x.shape[-2:]))
    limit = rtol[..., None] * sizes.amax(-1, keepdim=True)
    return (sizes > (limit.clamp(min=0) if atol is None else limit.maximum(atol[..., None]))).sum(
        -1
    )


@decomposes("aten::linalg_matrix_rank.tol_tensor", repairs=True)
def matrix_rank_above(x: Tensor, tol: Tensor, hermitian: bool) -> Tensor:
    return matrix_rank(x, tol, torch.zeros((), dtype=tol.dtype, device=x.device), hermitian)


def _has_large_partial_products(i1: Tensor, i2: Tensor, i3: Tensor, *_: Any) -> bool:
    """The kernel takes one slice at a time, whereas `einsum` holds the product of two factors."""
    size = i1.shape[:1].numel() * max(i1.numel(), i2.numel(), i3.numel())
    return size > 256 * LARGE or (size > 16 * LARGE and trains_much_that_is_shared(i1, i2, i3))


def _may_overflow(*factors: Tensor) -> bool:
    """`einsum` multiplies in another order than the kernel. An accelerator is not made to wait."""

    def is_moderate(x: Tensor) -> bool:
        return internals.holds(lambda: x.abs() < torch.finfo(x.dtype).max ** 0.5)

    floats = [x for x in factors if x.is_cpu and x.is_floating_point()]
    return internals.can_read_values() and not all(map(is_moderate, floats))


@decomposes(
    "aten::_trilinear",
    loops_when=lambda *args: _has_large_partial_products(*args) or _may_overflow(*args[:3]),
)
def trilinear(i1: Tensor, i2: Tensor, i3: Tensor, *dims: Any) -> Tensor:
    *missing, summed, _ = dims
    rank = i1.dim() + len(missing[0])

    def letters_but(left_out: list[int]) -> str:
        return "".join(
            ascii_letters[d] for d in range(rank) if d not in [i % rank for i in left_out]
        )

    return torch.einsum(f"{','.join(map(letters_but, missing))}->{letters_but(summed)}", i1, i2, i3)
