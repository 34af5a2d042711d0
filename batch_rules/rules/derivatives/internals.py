"""The private torch API that tells which derivatives follow a tensor, and suspends them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast, _functorch, _is_fwd_grad_enabled
from torch.autograd import forward_ad

without_autocast = _DisableAutocast


def is_followed(*values: Any) -> bool:
    """Whether any derivative may be taken by one of these. False means that all are constants."""
    reverse, forward = torch.is_grad_enabled(), _is_forward_mode_on()
    for value in values:
        while isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            if reverse and value.requires_grad:
                return True
            if not _functorch.is_functorch_wrapped_tensor(value):
                if forward and _has_plain_tangent(value):
                    return True
                break
            if forward and _functorch.maybe_get_level(value) in _forward_levels():
                return True  # an outer level's tangent cannot be seen from here
            value = _functorch.get_unwrapped(value)
    return False


def is_in_plain_forward_mode() -> bool:
    """Whether `forward_ad.dual_level` is open around the transforms, rather than a `jvp`."""
    return _is_forward_mode_on() and not _forward_levels()


def _is_forward_mode_on() -> bool:
    return forward_ad._current_level >= 0 and _is_fwd_grad_enabled()


def _forward_levels() -> list[int]:
    layers = _functorch.get_interpreter_stack() or ()
    return [layer.level() for layer in layers if layer.key() == _functorch.TransformType.Jvp]


def _has_plain_tangent(tensor: Tensor) -> bool:
    with torch._C._DisableFuncTorch():
        return forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def without_derivatives() -> Iterator[None]:
    """Nothing is followed in here, so that no repair is active either."""
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
        yield
