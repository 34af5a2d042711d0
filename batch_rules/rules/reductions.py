"""Ops to which an empty list of dims means none, though torch's rules take it for all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batch_rules.registry import wraps


@wraps("aten::all.dims", "aten::any.dims", when=lambda x, dim, _: dim == [])
def truth_over(
    stock: Callable[..., Tensor], x: Tensor, dim: list[int] | None, keepdim: bool
) -> Tensor:
    return stock(x.unsqueeze(0), [0], False)


@wraps("aten::_fft_c2c", when=lambda x, dim, *_: not dim)
def fft(stock: Callable[..., Tensor], x: Tensor, dim: list[int], *options: Any) -> Tensor:
    return x.clone()
