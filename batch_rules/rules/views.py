"""Views, copies of views, and their inverses."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
    has_lanes,
    is_0d,
    lane_dim,
    unless,
)
from batch_rules.lanes import Refusal, on_batches
from batch_rules.registry import batches, decomposes, overload, precedes, wraps
from batch_rules.shapes import aten, eager, shifted

Stock = Callable[..., Tensor]
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def copy_of_view(name: str, **options: Any) -> None:
    view = eager(name.replace("_copy", ""))

    @decomposes(name, **options)
    def rule(*args: Any) -> Tensor:
        return view(*args).clone(memory_format=torch.contiguous_format)


for _name in ("permute_copy", "squeeze_copy", "t_copy", "transpose_copy.int", "unsqueeze_copy"):
    copy_of_view(f"aten::{_name}")
for _name in ("squeeze_copy.dim", "squeeze_copy.dims"):
    # Where torch has a rule, it errs as squeeze's does.
    _has_rule = internals.has_own_rule(overload(f"aten::{_name}"))
    copy_of_view(f"aten::{_name}", repairs=True, when=is_0d if _has_rule else None)


@batches("aten::unfold_backward")
def unfold_backward(grad: Tensor, input_sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    if not input_sizes:
        return grad.sum(1)
    dim = dim % len(input_sizes) + 1
    return aten.unfold_backward(grad, [len(grad), *input_sizes], dim, size, step)


def scatter_into_a_view(name: str, view_name: str, repeats_source: bool = False) -> None:
    """torch's rules broadcast the source, do not convert it, and do not clamp the bounds.

    One that `repeats_source` writes it many times over, which multiplies its gradient.
    """
    op, view = eager(name), eager(view_name)

    def is_ordinary(x: Tensor, src: Tensor, *place: Any) -> bool:
        if repeats_source and internals.is_tracked_at_any_level(src):
            return False
        dim, *bounds = place[:3]
        if not all(bound is None or 0 <= bound <= x.shape[dim] for bound in bounds):
            return False
        return src.dtype is x.dtype and src.shape == view(x, *place).shape

    @batches(name, repairs=True, when=unless(is_ordinary))
    def rule(x: Tensor, src: Tensor, dim: int, *place: Any) -> Tensor:
        return op(x.contiguous() if x.stride(0) else x, src, shifted(dim, x), *place)


scatter_into_a_view("aten::select_scatter", "aten::select.int", repeats_source=True)
scatter_into_a_view("aten::slice_scatter", "aten::slice.Tensor")


@wraps("aten::as_strided_scatter")
def as_strided_scatter(stock: Stock, x: Tensor, *rest: Any) -> Tensor:
    """Takes each lane as stored contiguously, since a lane has no storage of its own."""
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
    if strides != sorted(strides, reverse=True):
        raise Refusal("aten::as_strided_scatter into a lane whose dims are permuted")
    output = on_batches(_scatter_into_dense_lanes, [x, *rest])
    return stock(x, *rest) if output is None else output


def _scatter_into_dense_lanes(
    x: Tensor, src: Tensor, size: list[int], stride: list[int], storage_offset: int | None
) -> Tensor:
    geometry = [len(x), *size], [prod(x.shape[1:]), *stride], storage_offset or 0
    return x.clone(memory_format=torch.contiguous_format).as_strided_scatter(src, *geometry)


@decomposes("aten::_chunk_cat")
def chunk_cat(tensors: list[Tensor], dim: int, num_chunks: int) -> Tensor:
    dim %= tensors[0].dim()

    def chunks(x: Tensor) -> Tensor:
        padding = [0, 0] * (x.dim() - dim - 1) + [0, -x.shape[dim] % num_chunks]
        return aten.constant_pad_nd(x, padding).reshape(*x.shape[:dim], num_chunks, -1)

    return torch.cat([chunks(x) for x in tensors], dim + 1)


@wraps("aten::flip", "aten::roll", when=is_0d)
def rearrange(stock: Stock, x: Tensor, *args: Any) -> Tensor:
    """With no dims to act on, torch's rules act on the lanes."""
    return x.clone()


@wraps(
    "aten::squeeze.dim",
    "aten::squeeze.dims",
    "aten::squeeze_.dim",
    "aten::squeeze_.dims",
    when=is_0d,
)
def squeeze(stock: Stock, x: Tensor, dim: int | list[int]) -> Tensor:
    """A 0-d tensor takes -1 as well as 0, but torch's rules take only 0."""
    return stock(x, 0 if isinstance(dim, int) else [0] * len(dim))


@decomposes(
    "aten::squeeze_",
    repairs=True,
    when=lambda x: lane_dim(x) != 0 or internals.vmap_depth() > 1 or internals.lane_count(x) < 2,
)
def squeeze_all_(x: Tensor) -> Tensor:
    """torch's rule miscounts the dims that lie before the lanes, and drops a single lane."""
    for dim in reversed(range(x.dim())):
        x.squeeze_(dim)
    return x


@wraps("aten::_to_copy", when=lambda *args: args[-1] in _CHANNELS_LAST)
def to_copy(stock: Stock, x: Tensor, *options: Any) -> Tensor:
    """A batch cannot be channels-last, and the values do not depend on it."""
    return stock(x, *options[:-1], None)


def _refuse(name: str) -> RuntimeError:
    return Refusal(f"{name}, which would rearrange memory that lanes share; use reshape or slicing")


@wraps("aten::resize_", when=lambda x, size, _: prod(size) != x.numel())
def resize_(stock: Stock, x: Tensor, size: list[int], memory_format: Any) -> Tensor:
    """torch's rule resizes the whole batch, which moves data between lanes if any is dropped."""
    batch, dim = internals.unwrap(x, internals.current_level())
    plain, dims = internals.peel(x)
    if dim == 0 and 0 < prod(size) < x.numel():
        # Restrided first, the batch already has the size that torch's rule then asks for.
        depth, strides = len(dims), [prod(size[d + 1 :]) for d in range(len(size))]
        if list(plain.shape[depth:]) == size:  # an inner vmap has seen to it
            return stock(x, size, memory_format)
        if depth > 1 and not any(dims) and plain.is_contiguous():
            with internals.outside_transforms():
                plain.as_strided_(
                    [*plain.shape[:depth], *size], [*plain.stride()[:depth], *strides]
                )
        else:
            with internals.below_this_level():
                batch.as_strided_([len(batch), *size], [batch.stride(0), *strides])
    elif dim is not None and 0 < x.numel() < prod(size):
        raise _refuse("aten::resize_ to more elements")
    return stock(x, size, memory_format)


@decomposes("aten::resize_as_")
def resize_as_(x: Tensor, the_template: Tensor, memory_format: Any) -> Tensor:
    if x.shape == the_template.shape:
        return x
    return x.resize_(the_template.shape, memory_format=memory_format)


@precedes("aten::as_strided_", when=has_lanes)
@wraps("aten::as_strided_")  # for the calls that torch's own batching rules make
def as_strided_(
    stock: Stock, x: Tensor, size: list[int], stride: list[int], storage_offset: int | None
) -> Tensor:
    """The fallback restrides a temporary and returns x unchanged.

    That is right where only dims of size 1 get new strides, as in torch's global average pooling.
    Autograd must not see even that call: its formula would read the strides of the batch.
    """
    dense = [prod(size[d + 1 :]) for d in range(len(size))]
    keeps = [x.stride(), dense] if 1 in size else [x.stride()]
    is_same = any(all(n == 1 or a == b for n, a, b in zip(size, stride, old)) for old in keeps)
    if list(x.shape) == size and is_same and storage_offset is None:
        return x
    raise _refuse("aten::as_strided_")
