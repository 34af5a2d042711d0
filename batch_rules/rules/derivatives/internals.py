"""The private torch API that tells which derivatives follow a tensor, and suspends them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast, _functorch, _is_fwd_grad_enabled
from torch.autograd import forward_ad

from batch_rules.internals import layers_of

without_autocast = _DisableAutocast


def is_followed(*values: Any) -> bool:
    """Whether any derivative may be taken by one of these. False means that all are constants."""
    layers = [layer for value in values if _is_inexact(value) for layer in layers_of(value)]
    if torch.is_grad_enabled() and any(layer.requires_grad for layer in layers):
        return True
    if not _is_fwd_grad_enabled():
        return False
    if levels := _forward_levels():  # an outer level's tangent cannot be seen from here
        return any(_functorch.maybe_get_level(layer) in levels for layer in layers)
    return is_in_plain_forward_mode() and any(map(_has_plain_tangent, layers))


def is_in_plain_forward_mode() -> bool:
    """Whether `forward_ad.dual_level` is open around the transforms, rather than a `jvp`."""
    return forward_ad._current_level >= 0 and _is_fwd_grad_enabled() and not _forward_levels()


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _forward_levels() -> list[int]:
    layers = _functorch.get_interpreter_stack() or ()
    return [layer.level() for layer in layers if layer.key() == _functorch.TransformType.Jvp]


def _has_plain_tangent(tensor: Tensor) -> bool:
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return False
    with torch._C._DisableFuncTorch():
        return forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def without_derivatives() -> Iterator[None]:
    """Nothing is followed in here, so that no repair is active either."""
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
        yield
