"""Half precision and autocast."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.internals import OpOverload


def is_half(value: Any) -> bool:
    """Whether it is a tensor of float16 or bfloat16."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 2


def is_mixed(x: Tensor, *others: Any) -> bool:
    """Whether a half-precision input meets weights of another dtype, as it does under autocast."""
    return is_half(x) and any(y.dtype is not x.dtype for y in others if isinstance(y, Tensor))


def widened(value: Any) -> Any:
    """Half precision becomes float32, in which fused kernels compute too."""
    return value.float() if is_half(value) else value


def widest(x: Tensor) -> Tensor:
    """In double precision, except on MPS, which has none."""
    return x.to(torch.promote_types(x.dtype, torch.float32 if x.is_mps else torch.float64))


def in_float32(stock: Callable[..., Any], *args: Any) -> Any:
    """A rule that widens the operands for torch's. The runner then rounds the results, once."""
    return stock(*map(widened, args))


def device_under_autocast(values: Sequence[Any]) -> str | None:
    """The type of the call's device, if autocast is on for it. A CPU scalar may lie beside it."""
    if not internals.is_autocast_on():
        return None
    tensors = (x for v in values for x in (v if isinstance(v, list) else [v]))
    devices = (x.device.type for x in tensors if isinstance(x, Tensor) and not x.is_cpu)
    device = next(devices, "cpu")
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return device if is_on else None


def is_cast_by_autocast(op: OpOverload, values: Sequence[Any]) -> bool:
    """Whether autocast is on, and has a policy for the op or may have one for its parts."""
    device = device_under_autocast(values)
    if device is None:
        return False
    return internals.is_composite(op) or internals.has_autocast_policy(op, device)
