"""`torch.masked.var` and `std`. They are Python code, so `patches.py` installs this repair."""

from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.rules.derivatives.reductions import root
from batch_rules.rules.derivatives.surrogates import Stock


def std_or_var(stock: Stock, input: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch divides by a count of zero where all is masked, and takes the root of zero."""
    if torch.compiler.is_compiling() or not (internals.is_wrapped(input) and is_followed(input)):
        return stock(input, *args, **options)
    mask: Any = options.get("mask")
    if _is_plain_mask_for(input, mask):
        input = input.where(mask.expand_as(input), 0)  # the NaN of a count of zero stops here
    if not options.get("take_sqrt"):
        return stock(input, *args, **options)
    return root(stock(input, *args, **{**options, "take_sqrt": False}))


def _is_plain_mask_for(x: Tensor, mask: Any) -> bool:
    is_boolean = isinstance(mask, Tensor) and mask.dtype is torch.bool
    return is_boolean and x.layout is mask.layout is torch.strided and mask.dim() <= x.dim()
