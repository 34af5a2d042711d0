"""Spots calls that torch accepts, but for which it defines no result or no derivative."""

from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.ops.tensors import identical, is_inexact
from vmap_conformance.samples.sample import Sample

aten = torch.ops.aten
_INDEX_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_UNPOOLS = (aten.max_unpool2d.default, aten.max_unpool3d.default)
_PADDING = 3  # around an input, in lengths of that input


def is_undefined(dispute: Dispute) -> bool:
    """Only made-up inputs are: an op's own samples are valid by definition."""
    if _reads_out_of_bounds(dispute):
        return True
    sample = dispute.sample
    if change := dispute.case.special:
        lanes = [list(lane) for lane in sample.lanes]
        for lane in lanes:
            lane[change.position] = change.put_into(lane[change.position])
        sample = sample.derive("values", str(change), lanes=tuple(map(tuple, lanes)))
    if not sample.derivation or dispute.about is About.RAISING:
        return False
    return _writes_collide(sample) or (dispute.trial.order > 0 and _cholesky_fails(sample))


def _reads_out_of_bounds(dispute: Dispute) -> bool:
    """Whether the eager result changes with what lies around its inputs in memory."""
    special, sample = dispute.case.special, dispute.sample
    if special is None or is_inexact(sample.tensors[special.position]):
        return False
    (layout,) = dispute.case.layouts
    batches = zip(dispute.trial.inputs, layout.in_dims)
    lane = [x if dim is None else x[special.lane] for x, dim in batches]

    def surrounded_by(fill: int) -> tuple[Tensor, ...]:
        def embedded(x: Tensor) -> Tensor:
            memory = x.new_full((2 * _PADDING + 1, *x.shape), fill)
            return memory[_PADDING].copy_(x)

        return sample.try_eagerly(tuple(map(embedded, lane))).outputs

    try:
        return not sample.eager.draws and not all(map(identical, *map(surrounded_by, (0, 1))))
    except Exception:  # the loop has accepted this lane, so what lay around it made the difference
        return dispute.references.plain.error is None


def _writes_collide(sample: Sample) -> bool:
    return _in_any_kernel(sample, lambda kernel, args: writes_per_entry(kernel, args) > 1)


def _cholesky_fails(sample: Sample) -> bool:
    """`cholesky_ex` then returns half a factorisation, and says so only in `info`."""

    def info(kernel: Any, args: tuple[Any, ...]) -> Tensor:
        return kernel(*args)[1] if kernel is aten.linalg_cholesky_ex.default else torch.empty(0)

    return _in_any_kernel(sample, info)


def _in_any_kernel(sample: Sample, flaws: Callable[[Any, tuple[Any, ...]], Tensor]) -> bool:
    for lane in sample.lanes:
        for kernel, args, *_ in sample.kernel_calls(lane):
            with suppress(RuntimeError, IndexError):  # the kernel has rejected these as well
                if flaws(kernel, args).any():
                    return True
    return False


def writes_per_entry(kernel: Any, args: tuple[Any, ...]) -> Tensor:
    """Counted by the kernel's accumulating twin. Empty if the kernel overwrites nothing."""

    def ones(like: Tensor) -> Tensor:
        return torch.ones_like(like, dtype=torch.int64)

    match args:
        case (x, dim, index, src) if kernel in (aten.scatter.src, aten.scatter_.src):
            return (0 * ones(x)).scatter_add(dim, index, ones(src))
        case (x, dim, index, src) if kernel in (aten.index_copy.default, aten.index_copy_.default):
            return (0 * ones(x)).index_add(dim, index, ones(src))
        case (x, index, src) if kernel in (aten.put.default, aten.put_.default):
            return (0 * ones(x)).put(index, ones(src), accumulate=True)
        case (x, indices, src) if kernel in _INDEX_PUTS:
            return aten.index_put(0 * ones(x), indices, ones(src), True)
        case (_, index, sizes, *_) if kernel in _UNPOOLS:
            index = index.flatten(-len(sizes))
            return index.new_zeros(*index.shape[:-1], prod(sizes)).scatter_add(
                -1, index, ones(index)
            )
    return torch.empty(0)
