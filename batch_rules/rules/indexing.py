"""Reading and writing at indices and masks."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import batches, decomposes, precedes, wraps
from batch_rules.shapes import as_rows, aten, fold, shifted

Stock = Callable[..., Tensor]


def _from_the_front(index: Tensor, size: int) -> Tensor:
    return index if _needs_no_care(index, size) else torch.where(index < 0, index + size, index)


def _needs_no_care(index: Tensor, size: int) -> bool:
    """Looking is cheaper than mending, unless it means waiting for a device."""
    return index.is_cpu and internals.is_known_within(index, size)


@precedes(
    "aten::index_fill.int_Tensor",
    "aten::index_fill.int_Scalar",
    when=lambda *_: internals.is_under_vmap() or bool(internals.derivative_modes()),
)
def index_fill(stock: Stock, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """torch's rule gives all lanes one value, and its backward needs `unique`."""
    size = x.shape[dim] if x.dim() else 1
    chosen = torch.zeros(size, dtype=torch.bool, device=x.device)
    chosen = chosen.scatter(0, _from_the_front(index.flatten(), size), True)
    shape = [size if d == dim % x.dim() else 1 for d in range(x.dim())]
    return x.masked_fill(chosen.view(shape), value)


@wraps("aten::index_select", "aten::index_add", "aten::index_copy")
def with_index_vector(stock: Stock, x: Tensor, dim: int, index: Tensor, *args: Any) -> Tensor:
    """torch's rules take the lanes of a 0-d index for its entries."""
    return stock(x, dim, index if index.dim() else index[None], *args)


@batches("aten::index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    """Lays the lanes end to end along `dim`."""
    if x.dim() == 1:
        return index_reduce(x[:, None], 0, index, as_rows(source), reduce, include_self)[:, 0]
    dim = shifted(dim, x)
    if dim != 1:
        operands = x.movedim(dim, 1), 0, index, source.movedim(dim, 1)
        return index_reduce(*operands, reduce, include_self).movedim(1, dim).contiguous()
    lanes, size = x.shape[:2]
    index = as_rows(index)
    places = index.add(torch.arange(lanes, device=index.device).unsqueeze(1), alpha=size)
    if not _needs_no_care(index, size):
        # An index beyond its lane must stay out of range, not land in the next lane.
        places = places.where((index >= 0) & (index < size), -1)
    source = fold(source) if source.dim() > 1 else source
    joined = fold(x).index_reduce(0, places.flatten(), source, reduce, include_self=include_self)
    return joined.view(x.shape)


@batches("aten::take")
def take(x: Tensor, index: Tensor) -> Tensor:
    rows = as_rows(x)
    return rows.gather(1, _from_the_front(as_rows(index), rows.shape[1])).view(index.shape)


@batches("aten::put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    rows = as_rows(x)
    scatter = rows.scatter_add if accumulate else rows.scatter
    return scatter(1, _from_the_front(as_rows(index), rows.shape[1]), as_rows(source)).view(x.shape)


@precedes("aten::take_along_dim")
def take_along_dim(stock: Stock, x: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """torch flattens with `view`, which a batch dim in the middle defeats."""
    return x.flatten().gather(0, indices.flatten()) if dim is None else stock(x, indices, dim)


@precedes("aten::one_hot", when=lambda *_: internals.is_under_vmap())
def one_hot(stock: Stock, x: Tensor, num_classes: int) -> Tensor:
    """torch's rule gives a class out of range a row of zeros."""
    is_checkable = num_classes > 0 and internals.can_read_values() and not x.is_meta
    if is_checkable and not internals.is_known_within(x, num_classes):
        raise RuntimeError(f"Class values must be non-negative and smaller than {num_classes}.")
    return stock(x, num_classes)


def _ranks_in(mask: Tensor) -> Tensor:
    """1, 2, 3 and so on where the flattened mask is set, and 0 elsewhere."""
    return mask.flatten().cumsum(0) * mask.flatten()


@decomposes("aten::masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():  # still an error if the mask asks for any
        return torch.where(mask, source.new_zeros(1).gather(0, _ranks_in(mask)).view(x.shape), x)
    values = source.flatten().gather(0, mask.flatten().cumsum(0).sub_(1).clamp_min_(0))
    return torch.where(mask, values.view(x.shape), x).contiguous()


@decomposes("aten::masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    gathered = grad.new_zeros(1 + prod(sizes)).scatter_add(0, _ranks_in(mask), grad.flatten())
    return gathered[1:].view(sizes)


@decomposes("aten::masked_select_backward", repairs=True)
def masked_select_backward(grad: Tensor, input: Tensor, mask: Tensor) -> Tensor:
    return masked_scatter(torch.zeros_like(input), mask, grad)


@decomposes("aten::nonzero_static")
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    counts = (x.flatten() != 0).cumsum(0)
    places = torch.searchsorted(counts, torch.arange(1, size + 1, device=x.device))[:, None]
    strides = [max(1, prod(x.shape[d + 1 :])) for d in range(x.dim())]
    sizes = [max(1, n) for n in x.shape]
    divisors, moduli = (
        torch.tensor(v, dtype=torch.long, device=x.device) for v in (strides, sizes)
    )
    return torch.where(places < x.numel(), places // divisors % moduli, fill_value)


def _holds_the_number(sequence: Tensor, number: float, *_: Any) -> bool:
    dtype = torch.result_type(sequence, number)
    if dtype is torch.bool or dtype.is_complex:
        return False
    return dtype.is_floating_point or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


@decomposes("aten::searchsorted.Scalar", repairs=True, when=_holds_the_number)
def searchsorted(sequence: Tensor, self: float, *options: Any) -> Tensor:
    """Where torch has a rule, it accepts a 0-d sequence and hands the number on as a tensor."""
    out_int32, right, side, sorter = options
    value = torch.full((1,), self, dtype=torch.result_type(sequence, self), device=sequence.device)
    found = torch.searchsorted(
        sequence, value, out_int32=out_int32, right=right, side=side, sorter=sorter
    )
    return found[0]


@decomposes("aten::isin.Tensor_Tensor", repairs=True)
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    if not test_elements.numel():
        return torch.full_like(elements, invert, dtype=torch.bool)
    common = torch.result_type(elements, test_elements)  # a lane that is 0-d does not widen
    elements, test_elements = elements.to(common), test_elements.to(common)
    # NaN would upset the search, and equals nothing anyway.
    known = test_elements.flatten()
    ordered = known.where(known == known, known.nan_to_num(-torch.inf).amax()).sort().values
    places = torch.searchsorted(ordered, elements.flatten()).clamp(max=len(ordered) - 1)
    found = (ordered.gather(0, places) == elements.flatten()) & (known == known).any()
    return (found != invert).view(elements.shape)


@decomposes("aten::isin.Tensor_Scalar")
def is_scalar(elements: Tensor, test_element: float, assume_unique: bool, invert: bool) -> Tensor:
    return (elements == test_element) != invert


@decomposes("aten::isin.Scalar_Tensor")
def has_scalar(element: float, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    return (test_elements == element).any() != invert


@batches("aten::segment_reduce")
def segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor,
    indices: None,
    offsets: Tensor,
    axis: int,
    *rest: Any,
) -> Tensor:
    unsafe, initial = rest
    segments = {"lengths": lengths, "offsets": offsets, "axis": shifted(axis, data)}
    return aten.segment_reduce(data, reduce, **segments, unsafe=unsafe, initial=initial)


@batches("aten::_segment_reduce_backward")
def segment_reduce_backward(grad: Tensor, output: Tensor, data: Tensor, *rest: Any) -> Tensor:
    reduce, lengths, offsets, axis, initial = rest
    segments = {"lengths": lengths, "offsets": offsets, "axis": shifted(axis, data)}
    return aten._segment_reduce_backward(grad, output, data, reduce, **segments, initial=initial)
