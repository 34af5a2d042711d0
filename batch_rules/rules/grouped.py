"""The grouped matrix product, which mixtures of experts use."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import LARGE, has_lanes, is_differentiated
from batch_rules.lanes import in_turns, on_batches
from batch_rules.registry import precedes

_ALIGNMENT = 16  # bytes, which the kernel demands of the rows or the columns


def _in_forward_mode() -> bool:
    return "forward" in internals.derivative_modes()


def _are_ordered(ends: Tensor) -> bool:
    if not internals.can_read_values():
        return True
    return len(ends) > 0 and internals.holds(lambda: (ends[0] >= 0) & (ends.diff() >= 0).all())


@precedes("aten::_grouped_mm", when=lambda *args: has_lanes(*args) or _in_forward_mode())
def grouped_mm(stock: Callable[..., Tensor], a: Tensor, *rest: Any) -> Tensor:
    """One plain product for each group. Beyond the last offset it gives 0, not garbage."""
    b, offs, *options = rest
    if offs is None:
        return torch.stack([x @ y for x, y in zip(a.unbind(), b.unbind())])
    is_ordered = _are_ordered(offs)
    if is_ordered and internals.can_read_values() and not has_lanes(offs):
        return _by_slices(a, b, internals.as_list(offs))
    # Masks multiply the work by the number of groups, but have every derivative.
    is_small = a.numel() + b.numel() <= 4 * LARGE
    if is_ordered and (_in_forward_mode() or (is_small and internals.derivative_modes())):
        return _by_masks(a, b, offs)
    if internals.is_vmap_innermost():
        output = on_batches(
            _by_the_kernel if is_ordered else _in_turns, [a, b, offs], broadcasts=True
        )
        if output is not None:
            return output
    return stock(a, b, offs, *options)


def _by_slices(a: Tensor, b: Tensor, ends: list[int]) -> Tensor:
    def cut(x: Tensor, dim: int) -> tuple[Tensor, ...]:
        """The groups, and then the rest."""
        borders = [0, *(min(end, x.shape[dim]) for end in ends), x.shape[dim]]
        return x.split([end - start for start, end in pairwise(borders)], dim)

    if b.dim() == 3:
        *groups, rest = cut(a, 0)
        products = [x @ y for x, y in zip(groups, b.unbind())]
        return torch.cat([*products, rest.new_zeros(len(rest), b.shape[2])])
    if a.dim() == 3:
        return _by_slices(b.mT, a.mT, ends).mT.contiguous()
    return torch.stack([x @ y for x, y in zip(cut(a, 1)[:-1], cut(b, 0))])


def _by_masks(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    def members(count: int) -> tuple[Tensor, ...]:
        """For each group, a column that says which of `count` rows are in it."""
        places = torch.arange(count, device=a.device)
        is_in = (places >= F.pad(ends[:-1], (1, 0))[:, None]) & (places < ends[:, None])
        return is_in[..., None].unbind()

    if b.dim() == 3:
        # Masking both before and after keeps one group's infinities out of the others.
        groups = zip(members(len(a)), b.unbind())
        first, *others = ((a.where(rows, 0) @ y).where(rows, 0) for rows, y in groups)
        return sum(others, first)
    if a.dim() == 3:
        return _by_masks(b.mT, a.mT, ends).mT.contiguous()
    return torch.stack([a.where(rows.mT, 0) @ b.where(rows, 0) for rows in members(len(b))])


def _in_turns(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    a, b = _with_aligned_rows(a), _with_aligned_rows(b)
    return in_turns(torch._grouped_mm, a, b, ends.contiguous())


def _by_the_kernel(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Where the lanes share their experts, all rows are sorted by expert and take one call."""
    if not (a.dim() == 3 and b.dim() == 4 and len(b) == 1 < len(a)) or is_differentiated(a, b):
        return _in_turns(a, b, ends)
    places = torch.arange(a.shape[1], dtype=ends.dtype, device=a.device)
    experts = (places[:, None] >= ends[:, None]).sum(2).expand(a.shape[:2])
    order = experts.flatten().argsort(stable=True)
    totals = ends.clamp(max=a.shape[1]).expand(len(a), -1).sum(0).int()
    products = torch._grouped_mm(_with_aligned_rows(a.flatten(0, 1)[order]), b[0], totals)
    return products[order.argsort()].unflatten(0, a.shape[:2])


def _with_aligned_rows(batch: Tensor) -> Tensor:
    """The kernel takes rows or columns that are dense and aligned, which a batch dim may undo."""
    step = _ALIGNMENT // batch.itemsize
    for dense, apart in ((-1, -2), (-2, -1)):
        gap = batch.stride(apart)
        if batch.stride(dense) == 1 and gap % step == 0 and gap >= batch.shape[dense]:
            return batch
    width = batch.shape[-1]
    return F.pad(batch, (0, -width % step)).contiguous()[..., :width]
