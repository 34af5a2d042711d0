"""Attention: the CPU flash kernel, and the fused layers that modules use in eval mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import batches, precedes
from batch_rules.shapes import aten, eager, fold, is_beyond_one_backward, unfold, with_rank

Stock = Callable[..., Any]
_FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"
_KEY_PADDING = 1  # the mask_type of a mask shaped (samples, keys)


def _rows_dense(x: Tensor) -> Tensor:
    """With a last stride of 1: the kernel assumes that, and is silently wrong without."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def flash(name: str) -> None:
    op = eager(name)

    @batches(name)
    def rule(*args: Any) -> tuple[Tensor, ...]:
        *tensors, dropout_p, is_causal, mask, scale = args
        lanes, samples = tensors[0].shape[:2]
        if mask is not None:
            mask = with_rank(mask, 5).expand(-1, samples, -1, -1, -1)

        def attend(part: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
            *parts, hidden = (x if x is None else _rows_dense(part(x)) for x in (*tensors, mask))
            return op(*parts, dropout_p, is_causal, hidden, scale)

        if min(lanes, samples) < 2 or all(x.stride(0) for x in tensors):
            return tuple(unfold(output, lanes) for output in attend(fold))
        # Folding would copy a shared operand for every lane, so the shorter dim is looped over.
        dim = int(samples < lanes)
        turns = [
            attend(partial(torch.select, dim=dim, index=i)) for i in range(min(lanes, samples))
        ]
        return tuple(torch.stack(outputs, dim) for outputs in zip(*turns))


flash(_FLASH)
flash(f"{_FLASH}_backward")


@precedes("aten::scaled_dot_product_attention")
def attention(
    stock: Stock, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, *options: Any
) -> Tensor:
    """The plain formula, for the derivatives that the fused kernels have no formula for."""
    if not is_beyond_one_backward():
        return stock(query, key, value, attn_mask, *options)
    dropout_p, is_causal, scale, enable_gqa = options
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    if attn_mask is not None and is_causal:  # the fused kernel takes both, but the formula does not
        future = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
        attn_mask, is_causal = attn_mask + future, False
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _multi_head(
    inputs: tuple[Tensor, ...],
    heads: int,
    weights: Any,
    mask: Tensor | None,
    mask_type: int | None,
    needs_shares: bool = False,
) -> tuple[Tensor, Any]:
    """The output and each head's attention. Any entry of the mask but 0 hides a key."""
    qkv_weight, qkv_bias, out_weight, out_bias = weights
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(inputs, qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    if mask is None and not needs_shares:  # the fused kernel never holds all the scores
        mixed = F.scaled_dot_product_attention(query, key, value)
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), None
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(hidden != 0, -torch.inf)
    shares = scores.softmax(-1)
    return F.linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias), shares


def _means_one_thing(mask: Tensor | None, args: tuple[Any, ...]) -> bool:
    """The fused layers read an additive mask as a boolean one, but a module that needs gradients
    does not use them. So the gradient of such a call would be that of another function.
    """
    if mask is None or not mask.is_floating_point():
        return True
    if not (internals.derivative_modes() or internals.is_tracked(*args)):
        return True
    return internals.holds(lambda: (mask == 0) | (mask == -torch.inf))


@precedes("aten::_native_multi_head_attention", when=lambda *args: _means_one_thing(args[9], args))
def multi_head_attention(stock: Stock, *args: Any) -> tuple[Tensor, Tensor | None]:
    query, key, value, _, heads, *weights, mask, needs_shares, averages, mask_type = args
    if query.is_nested:
        return stock(*args)
    output, shares = _multi_head((query, key, value), heads, weights, mask, mask_type, needs_shares)
    if not needs_shares:
        return output, None
    return output, shares.mean(1) if averages else shares


@precedes(
    "aten::_transformer_encoder_layer_fwd", when=lambda *args: _means_one_thing(args[-2], args)
)
def encoder_layer(stock: Stock, x: Tensor, *args: Any) -> Tensor:
    if x.is_nested:
        return stock(x, *args)
    width, heads, *attention_weights, uses_gelu, norm_first, eps = args[:9]
    norms, expand, contract, (mask, mask_type) = args[9:13], args[13:15], args[15:17], args[17:]

    def attend(x: Tensor) -> Tensor:
        return _multi_head((x, x, x), heads, attention_weights, mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *expand)), *contract)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
