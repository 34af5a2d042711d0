"""Distances between rows."""

from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import batches
from batch_rules.shapes import aligned, aten


@batches("aten::_cdist_forward", repairs=True, broadcasts=True)
def cdist(x1: Tensor, x2: Tensor, *options: Any) -> Tensor:
    return aten._cdist_forward(*aligned(x1, x2), *options)


@batches("aten::_euclidean_dist", repairs=True, broadcasts=True)
def euclidean_dist(x1: Tensor, x2: Tensor) -> Tensor:
    return aten._euclidean_dist(*aligned(x1, x2))


@batches("aten::_cdist_backward", repairs=True)
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    """torch's rule leaves all else unbatched when only `grad` is, and gets lane 0 each time."""
    grad, x1, x2, cdist = (x.contiguous() for x in aligned(grad, x1, x2, cdist))
    return aten._cdist_backward(grad, x1, x2, p, cdist)


def _pairs(x: Tensor) -> Tensor:
    """Where pdist's pairs lie in the flattened square of all distances."""
    count = x.shape[1]
    rows, columns = torch.triu_indices(count, count, 1, device=x.device)
    return rows * count + columns


# The largest difference passes over a NaN in cdist, but not in pdist.
@batches("aten::_pdist_forward", when=lambda x, p: p != torch.inf or internals.holds(x.isfinite))
def pdist(x: Tensor, p: float) -> Tensor:
    square = torch.cdist(x, x, p, compute_mode="donot_use_mm_for_euclid_dist")
    return square.flatten(1).index_select(1, _pairs(x))


@batches("aten::_pdist_backward")
def pdist_backward(grad: Tensor, self: Tensor, p: float, pdist: Tensor) -> Tensor:
    lanes, count = self.shape[:2]

    def symmetric(values: Tensor) -> Tensor:
        upper = values.new_zeros(lanes, count * count).index_copy(1, _pairs(self), values)
        return upper.view(lanes, count, count) + upper.view(lanes, count, count).mT

    return cdist_backward(symmetric(grad), self, self, p, symmetric(pdist))
