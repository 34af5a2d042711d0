"""Ops that look for entries: those under a mask, in a sorted sequence or in a set."""

from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from batch_rules.conditions import (
    has_lanes,
    is_large,
)
from batch_rules.registry import decomposes

_FEW = 8  # up to this many values, comparing with each is cheaper than a search


def _ranks_in(mask: Tensor) -> Tensor:
    """1, 2, 3 and so on where the flattened mask is set, and 0 elsewhere."""
    return mask.flatten().cumsum(0) * mask.flatten()


@decomposes("aten::masked_scatter", loops_when=is_large)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():  # still an error if the mask asks for any
        return torch.where(mask, source.new_zeros(1).gather(0, _ranks_in(mask)).view(x.shape), x)
    values = source.flatten().gather(0, mask.flatten().cumsum(0).sub_(1).clamp_min_(0))
    return torch.where(mask, values.view(x.shape), x).contiguous()


@decomposes("aten::masked_scatter_backward", loops_when=is_large)
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: list[int]) -> Tensor:
    grad, mask = torch.broadcast_tensors(grad, mask)
    gathered = grad.new_zeros(1 + prod(sizes)).scatter_add(0, _ranks_in(mask), grad.flatten())
    return gathered[1:].view(sizes)


@decomposes(
    "aten::masked_select_backward", repairs=True, when=lambda grad, x, mask: x.shape != mask.shape
)
def masked_select_backward(grad: Tensor, input: Tensor, mask: Tensor) -> Tensor:
    return masked_scatter(torch.zeros_like(input), mask, grad)


@decomposes("aten::nonzero_static", loops_when=is_large)
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    counts = (x.flatten() != 0).cumsum(0)
    places = torch.searchsorted(counts, torch.arange(1, size + 1, device=x.device))[:, None]
    strides = [max(1, prod(x.shape[d + 1 :])) for d in range(x.dim())]
    sizes = [max(1, n) for n in x.shape]
    divisors, moduli = (
        torch.tensor(v, dtype=torch.long, device=x.device) for v in (strides, sizes)
    )
    return torch.where(places < x.numel(), places // divisors % moduli, fill_value)


@decomposes("aten::searchsorted.Scalar", repairs=True)
def searchsorted(sequence: Tensor, self: float, *options: Any) -> Tensor:
    """Where torch has a rule, it accepts a 0-d sequence and hands the number on as a tensor."""
    out_int32, right, side, sorter = options
    dtype = torch.result_type(sequence, self)
    # A number too large for the dtype overflows or wraps around, as in the eager op.
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.full((1,), self, dtype=torch.promote_types(dtype, torch.float64), device="cpu")
    else:
        wide = torch.full((1,), self - 2**64 * (self >= 2**63), dtype=torch.long, device="cpu")
    value = wide.to(sequence.device, dtype)
    found = torch.searchsorted(
        sequence, value, out_int32=out_int32, right=right, side=side, sorter=sorter
    )
    return found[0]


@decomposes(
    "aten::isin.Tensor_Tensor",
    repairs=True,
    loops_when=lambda elements, tests, *_: (
        is_large(elements) or (is_large(tests) and has_lanes(tests))
    ),
)
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    if not test_elements.numel():
        return torch.full_like(elements, invert, dtype=torch.bool)
    common = torch.result_type(elements, test_elements)  # a lane that is 0-d does not widen
    elements, test_elements = elements.to(common), test_elements.to(common)
    known = test_elements.flatten()
    if len(known) <= _FEW:
        found = reduce(torch.logical_or, (elements == each for each in known.unbind()))
        return (found != invert).contiguous()
    # NaN would upset the search, and equals nothing anyway.
    largest = known.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax()
    ordered = known.where(known == known, largest).sort().values
    places = torch.searchsorted(ordered, elements.flatten()).clamp(max=len(ordered) - 1)
    found = (ordered.gather(0, places) == elements.flatten()) & (known == known).any()
    return (found != invert).view(elements.shape)


@decomposes("aten::isin.Tensor_Scalar")
def is_scalar(elements: Tensor, test_element: float, assume_unique: bool, invert: bool) -> Tensor:
    return (elements == test_element) != invert


@decomposes("aten::isin.Scalar_Tensor")
def has_scalar(element: float, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    return (test_elements == element).any() != invert
