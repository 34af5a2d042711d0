"""Batch norm and layer norm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import (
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


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, over: list[int]
) -> tuple[Tensor, Tensor]:
    """The gradient by x, and the terms of that by the weight, for a normalisation `over` dims.

    torch's rules take the saved mean and rstd for constants, so their own derivative is wrong.
    """
    wide = torch.promote_types(x.dtype, torch.float32)  # a variance overflows float16
    grad, x, rstd = grad.to(wide), x.to(wide), rstd.to(wide)
    centred = x - x.mean(over, keepdim=True)
    variance = centred.square().mean(over, keepdim=True)
    # The saved value, which has eps in it, with the variance's derivative.
    rstd = (rstd.detach() ** -2 + (variance - variance.detach())).rsqrt()
    normalized = centred * rstd
    scaled = grad if weight is None else grad * weight
    along = (scaled * normalized).mean(over, keepdim=True)
    by_x = rstd * (scaled - scaled.mean(over, keepdim=True) - normalized * along)
    return by_x, grad * normalized


def _masked(grads: Sequence[Tensor], output_mask: Sequence[bool]) -> tuple:
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, output_mask))


@wraps("aten::native_layer_norm_backward", when=is_differentiated)
def layer_norm_backward(stock: Stock, grad: Tensor, input: Tensor, *rest: Any) -> tuple:
    shape, _, rstd, weight, _, output_mask = rest
    by_x, terms = _gradients(grad, input, weight, rstd, list(range(-len(shape), 0)))
    return _masked([by_x, terms.sum_to_size(shape), grad.sum_to_size(shape)], output_mask)


@wraps("aten::native_batch_norm_backward", when=lambda *args: args[7] and is_differentiated(*args))
def batch_norm_backward(stock: Stock, grad: Tensor, input: Tensor, *rest: Any) -> tuple:
    weight, _, _, _, rstd, _, _, output_mask = rest
    over, per_channel = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    weight = None if weight is None else weight.reshape(per_channel)
    by_x, terms = _gradients(grad, input, weight, rstd.reshape(per_channel), over)
    return _masked([by_x, terms.sum(over), grad.sum(over)], output_mask)
