"""Embeddings, and bags of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.kernels import on_batches
from batch_rules.registry import decomposes, precedes, wraps
from batch_rules.shapes import fold, unfold

_SUM, _MEAN, _MAX = range(3)
_KERNELS = ["", "_forward_only", "_backward", "_per_sample_weights_backward"]


@wraps("aten::embedding")
def embedding(
    stock: Callable[..., Tensor], weight: Tensor, indices: Tensor, padding_idx: int, *options: Any
) -> Tensor:
    """torch's rule stacks the tables, so only lane 0 has padding, and indices reach other lanes."""
    if not all(map(internals.is_batched, (weight, indices))):
        return stock(weight, indices, padding_idx, *options)
    is_outside = (indices < 0) | (indices >= len(weight))
    before_every_table = torch.iinfo(indices.dtype).min
    rows = stock(weight, indices.masked_fill(is_outside, before_every_table), -1, *options)
    if padding_idx < 0:
        return rows
    one_index = torch.full((1,), padding_idx, device=indices.device)
    padding = stock(weight, one_index, padding_idx, *options)[0]
    return torch.where((indices == padding_idx)[..., None], padding, rows)


@precedes(
    "aten::embedding_bag.padding_idx", avoids=[f"aten::_embedding_bag{part}" for part in _KERNELS]
)
def embedding_bag(
    stock: Callable[..., tuple],
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple:
    """Looks the rows up and reduces them by bag. Gradients are dense.

    The other three outputs, which only the kernel's own backward reads, are empty.
    """
    lookups = [x for x in (indices, offsets, per_sample_weights) if x is not None]
    is_plain = not (internals.derivative_modes() or internals.peel(weight)[1])
    if scale_grad_by_freq or (is_plain and not any(map(internals.is_batched, lookups))):
        options = mode, sparse, per_sample_weights, include_last_offset, padding_idx
        return stock(weight, indices, offsets, scale_grad_by_freq, *options)
    count = len(offsets) - include_last_offset
    if is_plain:
        all_bags = partial(_all_bags, weight, mode, sparse, padding_idx)
        joined = on_batches(all_bags, [indices, offsets[:count], per_sample_weights])
        if joined is not None:
            return joined, *[offsets[:0]] * 3
    begun = torch.zeros(len(indices) + 1, dtype=torch.long, device=indices.device)
    begun = begun.scatter_add(0, offsets.long(), torch.ones_like(offsets, dtype=torch.long))
    bags = begun[:-1].cumsum(0) - 1
    if padding_idx is not None:
        bags = bags.where(indices != padding_idx % len(weight), count)
    rows = torch.embedding(weight, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    # One bag more than asked for takes the padding, and whatever lies beyond the last offset.
    bins = torch.zeros(count + 1, weight.shape[1], dtype=weight.dtype, device=weight.device)
    sizes = torch.zeros_like(bins[:, 0], dtype=bags.dtype).scatter_add(
        0, bags, torch.ones_like(bags)
    )
    places = bags[:, None].expand(rows.shape)
    if mode == _MAX:
        # From -inf, since even an excluded start shares the gradient in a tie.
        reduced = (bins - torch.inf).scatter_reduce(0, places, rows, "amax")
        reduced = reduced.where(sizes[:, None] > 0, 0)
    else:
        reduced = bins.scatter_add(0, places, rows)
    if mode == _MEAN:
        reduced = reduced / sizes.clamp(min=1)[:, None]
    return reduced[:count], *[offsets[:0]] * 3


def _all_bags(
    weight: Tensor, mode: int, sparse: bool, padding_idx: int | None, *batches: Tensor
) -> Tensor:
    """With one table for all lanes, the kernel can take all their bags at once."""
    indices, offsets, factors = batches
    starts = torch.arange(len(indices), dtype=offsets.dtype, device=offsets.device)
    offsets = offsets + starts[:, None] * indices.shape[1]
    options = mode, sparse, None if factors is None else fold(factors), False, padding_idx
    bags = torch.embedding_bag(weight, fold(indices), fold(offsets), False, *options)[0]
    return unfold(bags, len(indices))


@decomposes("aten::embedding_renorm_")
def embedding_renorm_(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    is_used = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
    is_used = is_used.scatter(0, indices.flatten().long(), True)
    norms = torch.linalg.vector_norm(weight, norm_type, 1)
    factors = torch.where(is_used & (norms > max_norm), max_norm / (norms + 1e-7), 1)
    return weight.mul_(factors[:, None])
