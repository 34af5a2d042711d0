"""Batch norm and layer norm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
    always,
    has_lanes,
    has_one_dtype,
    has_shape,
    is_differentiated,
    unless,
)
from batch_rules.registry import decomposes, wraps
from batch_rules.shapes import aten

Stock = Callable[..., tuple]


def _updates_lanes(running: Sequence[Tensor | None], training: bool) -> bool:
    return training and all(r is not None for r in running) and has_lanes(*running)


def _is_a_plain_batch_norm(x: Tensor, *rest: Any) -> bool:
    vectors, training = rest[:4], rest[4]
    is_alike = x.dim() > 1 and has_one_dtype(x, *vectors) and has_shape(x.shape[1:2], *vectors)
    return is_alike and not _updates_lanes(vectors[2:], training)


@wraps("aten::native_batch_norm", when=unless(_is_a_plain_batch_norm))
def batch_norm(stock: Stock, x: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple:
    """torch's rule reshapes the running statistics, and updates the copy if that makes one."""
    *running, training, momentum, eps = rest
    if not _updates_lanes(running, training):
        return stock(x, weight, bias, *rest)
    mean, var = running
    if internals.lane_levels(mean) != internals.lane_levels(var):  # torch would lose one update
        batch_norm(stock, x, weight, bias, mean, torch.ones_like(mean), training, momentum, eps)
        return batch_norm(
            stock, x, weight, bias, torch.zeros_like(var), var, training, momentum, eps
        )
    dense = [r.new_empty(r.shape).copy_(r) for r in running]
    outputs = stock(x, weight, bias, *dense, training, momentum, eps)
    for statistic, updated in zip(running, dense):
        # The kernel does not count its writes either, and autograd may have saved the tensor.
        with internals.uncounted_writes(statistic):
            statistic.copy_(updated)
    return outputs


@decomposes("aten::_native_batch_norm_legit", repairs=True)
def batch_norm_legit(*args: Any) -> tuple:
    return aten.native_batch_norm(*args)


@decomposes("aten::_batch_norm_with_update")
def batch_norm_with_update(x: Tensor, *rest: Any) -> tuple:
    y, *statistics = aten.native_batch_norm(x, *rest[:4], True, *rest[4:])
    return y.contiguous(), *statistics, torch.empty(0, dtype=torch.uint8, device=x.device)


@decomposes("aten::batch_norm_backward")
def batch_norm_with_update_backward(*args: Any) -> tuple:
    return aten.native_batch_norm_backward(*args[:-1])  # all but cuDNN's reserve


def _weight_terms(grad: Tensor, x: Tensor, rstd: Tensor, over: list[int]) -> Tensor:
    """The terms of the gradient by the weight, for a normalisation `over` those dims.

    torch's rules take the saved mean and rstd for constants here, so their own derivative is wrong.
    """
    wide = torch.promote_types(x.dtype, torch.float32)  # a variance overflows float16
    x, rstd = x.to(wide), rstd.to(wide)
    centred = x - x.mean(over, keepdim=True)
    variance = centred.square().mean(over, keepdim=True)
    # The saved value, which has eps in it, with the variance's derivative.
    rstd = (rstd.detach() ** -2 + (variance - variance.detach())).rsqrt()
    return grad * (centred * rstd)


def _is_weight_gradient_differentiated(
    x: Tensor, weight: Tensor | None, wanted: list[bool]
) -> bool:
    return weight is not None and wanted[1] and is_differentiated(x)


@wraps(
    "aten::native_layer_norm_backward",
    when=lambda *args: _is_weight_gradient_differentiated(args[1], args[5], args[-1]),
    skips_probe=always,
)
def layer_norm_backward(stock: Stock, grad: Tensor, input: Tensor, *rest: Any) -> tuple:
    shape, _, rstd, weight, _, wanted = rest
    by_x, _, by_bias = stock(grad, input, *rest[:-1], [wanted[0], False, wanted[2]])
    terms = _weight_terms(grad, input, rstd, list(range(-len(shape), 0)))
    return by_x, terms.sum_to_size(shape).to(weight.dtype), by_bias


@wraps(
    "aten::native_batch_norm_backward",
    when=lambda *args: args[7] and _is_weight_gradient_differentiated(args[1], args[2], args[-1]),
    skips_probe=always,
)
def batch_norm_backward(stock: Stock, grad: Tensor, input: Tensor, *rest: Any) -> tuple:
    weight, _, _, _, rstd, _, _, wanted = rest
    by_x, _, by_bias = stock(grad, input, *rest[:-1], [wanted[0], False, wanted[2]])
    over, per_channel = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    terms = _weight_terms(grad, input, rstd.reshape(per_channel), over)
    return by_x, terms.sum(over).to(weight.dtype), by_bias
