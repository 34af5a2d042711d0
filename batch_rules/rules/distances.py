"""Distances between rows."""

from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
    LARGE,
    Condition,
    is_shared,
    lane_dim,
    shares_much,
)
from batch_rules.registry import batches
from batch_rules.shapes import aligned, aten, eager


def _is_ragged(x1: Tensor, x2: Tensor, *_: Any) -> bool:
    """torch's rules expect two batches of one shape, with their lanes first."""
    return x1.shape[:-2] != x2.shape[:-2] or bool(lane_dim(x1) or lane_dim(x2))


def _are_matrices(x1: Tensor, x2: Tensor, *_: Any) -> bool:
    return min(x1.dim(), x2.dim()) > 1


def distances(name: str, when: Condition) -> None:
    op = eager(name)

    @batches(name, repairs=True, broadcasts=True, when=when, skips_probe=_are_matrices)
    def rule(*args: Any) -> Tensor:
        return op(*aligned(*args))


distances("aten::_cdist_forward", lambda *args: _is_ragged(*args) or not _are_matrices(*args))
distances("aten::_euclidean_dist", lambda *args: _is_ragged(*args) and _are_matrices(*args))


@batches(
    "aten::_cdist_backward",
    repairs=True,
    when=lambda *args: is_shared(args[-1]),
    loops_when=lambda grad, x1, x2, *_: shares_much(x1, x2),
)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    """torch's rule leaves all else unbatched when only `grad` is, and gets lane 0 each time."""
    grad, x1, x2, cdist = (x.contiguous() for x in aligned(grad, x1, x2, cdist))
    return aten._cdist_backward(grad, x1, x2, p, cdist)


def _has_many_pairs(x: Tensor) -> bool:
    """The square of all distances is twice the work."""
    return x.dim() == 2 and len(x) * x.numel() > LARGE


def _pairs(x: Tensor) -> Tensor:
    """Where pdist's pairs lie in the flattened square of all distances."""
    count = x.shape[1]
    rows, columns = torch.triu_indices(count, count, 1, device=x.device)
    return rows * count + columns


# The largest difference passes over a NaN in cdist, but not in pdist.
@batches(
    "aten::_pdist_forward",
    when=lambda x, p: p != torch.inf or internals.holds(x.isfinite),
    loops_when=lambda x, p: _has_many_pairs(x) and x.is_contiguous(),
)
def pdist(x: Tensor, p: float) -> Tensor:
    square = torch.cdist(x, x, p, compute_mode="donot_use_mm_for_euclid_dist")
    return square.flatten(1).index_select(1, _pairs(x))


@batches("aten::_pdist_backward", loops_when=lambda grad, x, *_: _has_many_pairs(x))
def pdist_backward(grad: Tensor, self: Tensor, p: float, pdist: Tensor) -> Tensor:
    lanes, count = self.shape[:2]

    def symmetric(values: Tensor) -> Tensor:
        upper = values.new_zeros(lanes, count * count).index_copy(1, _pairs(self), values)
        return upper.view(lanes, count, count) + upper.view(lanes, count, count).mT

    return cdist_backward(symmetric(grad), self, self, p, symmetric(pdist))
