"""Stand-ins for the tensor methods that torch cannot batch as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batch_rules.control_flow.following import agreed_value, is_following
from batch_rules.control_flow.internals import batch_levels, plain
from batch_rules.internals import is_wrapped


def _number(method: Callable[[Tensor], Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    """Lanes need only agree on what the conversion keeps of their values."""

    def read(x: Tensor) -> Any:
        if x.numel() != 1 or not _can_follow(x):
            return method(x)
        return agreed_value(x.reshape(()) if x.dim() else x, convert)

    return read


def _as_list(x: Tensor) -> Any:
    """`tolist` reads memory without asking the dispatcher, so no kernel could answer it."""
    return agreed_value(x) if _can_follow(x) else x.tolist()


def _can_follow(x: Tensor) -> bool:
    return bool(batch_levels(x)) and is_following()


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


_SET_DATA = vars(Tensor.__base__)["data"].__set__


def _set_data(x: Tensor, value: Tensor) -> None:
    """`module.to(dtype)` does `p.data = p` if `p` has that dtype, which the transforms refuse."""
    if isinstance(value, Tensor) and plain(value) is plain(x) and value.shape == x.shape:
        return
    if isinstance(value, Tensor) and is_wrapped(value):  # torch would crash at the next use of `x`
        raise RuntimeError("`.data` cannot be set to a tensor that a transform has computed")
    _SET_DATA(x, value)


REWRITES: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.__bool__: _number(Tensor.__bool__, bool),
    Tensor.__int__: _number(Tensor.__int__, int),
    Tensor.tolist: _as_list,
    Tensor.__setitem__: _assign,
    _SET_DATA: _set_data,
}
