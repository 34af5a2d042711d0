"""Spots calls that torch accepts, but for which it defines no result or no derivative."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.samples.sample import Sample

aten = torch.ops.aten
_INDEX_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)


def writes_collide(sample: Sample) -> bool:
    return _in_any_kernel(sample, lambda kernel, args: _writes_per_entry(kernel, args) > 1)


def cholesky_fails(sample: Sample) -> bool:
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


def _writes_per_entry(kernel: Any, args: tuple[Any, ...]) -> Tensor:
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
    return torch.empty(0)
