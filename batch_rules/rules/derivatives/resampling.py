"""Antialiased resizing, whose backward honours a scale that the op ignores."""

from typing import Any

from torch import Tensor

from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.surrogates import Stock, take_apart

_OPS = ["aten::_upsample_bilinear2d_aa", "aten::_upsample_bicubic2d_aa"]


def _is_scaled(x: Tensor, size: Any, align_corners: bool, *scales: Any) -> bool:
    return x.is_cpu and any(scale is not None for scale in scales) and is_followed(x)


@precedes(*_OPS, when=_is_scaled)
def resize(
    stock: Stock, x: Tensor, output_size: list[int], align_corners: bool, *scales: float | None
) -> Tensor:
    """The CPU kernel skips a dim whose size does not change."""
    changes = [old != new for old, new in zip(x.shape[-2:], output_size)]
    used = [scale if is_used else None for scale, is_used in zip(scales, changes)]
    return stock(x, output_size, align_corners, *used)


take_apart(*(f"{name}.vec" for name in _OPS), when=_is_scaled)
