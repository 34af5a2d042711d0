"""Stand-ins for the tensor methods that torch cannot batch as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batch_rules.control_flow.internals import batch_levels


def _truth(x: Tensor) -> bool:
    """Lanes need only agree on what a conversion keeps of their value."""
    return bool(x != 0 if batch_levels(x) else x)


def _integer(x: Tensor) -> int:
    if batch_levels(x) and x.is_floating_point():
        x = x.detach().trunc() + 0  # which makes 0.0 of -0.0
    return int(x)


def _assign(x: Tensor, index: Any, value: Any) -> None:
    """`x[mask] = number` selects as many entries as the data says, but changes no shape."""
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and batch_levels(index)
    is_number = isinstance(value, int | float) or (
        isinstance(value, Tensor) and not value.dim() and value.dtype is x.dtype
    )
    if is_mask and is_number and index.shape == x.shape[: index.dim()] and batch_levels(x):
        x.masked_fill_(index[(..., *[None] * (x.dim() - index.dim()))], value)
    else:
        x[index] = value


REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.__int__: _integer,
    Tensor.__setitem__: _assign,
}
