"""The transforms that are active, and the plain values behind the tensors that they wrap."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch
_REVERSE_ENTRIES = {"grad_and_value_impl": "grad", "_vjp_with_argnums": "vjp"}


class Level(NamedTuple):
    number: int
    kind: str  # vmap, grad, vjp, jvp or functionalize


class Unwrapped(NamedTuple):
    values: Tensor  # of all lanes
    batch_dims: dict[int, int]  # by level; each is a dim of one lane of the outer levels
    is_tracked: bool  # whether some derivative is taken through it


def is_under_a_transform() -> bool:
    return _functorch.peek_interpreter_stack() is not None


def active_levels() -> list[Level]:
    """Outermost first."""
    interpreters = _functorch.get_interpreter_stack() or []
    levels = [Level(each.level(), each.key().name.lower()) for each in interpreters]
    if all(level.kind != "grad" for level in levels):
        return levels
    # Only the Python stack tells a `grad` from a `vjp`, whose backward pass may yet be batched.
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
    entries = (_REVERSE_ENTRIES[name] for name in reversed(names) if name in _REVERSE_ENTRIES)
    return [x._replace(kind=next(entries, "grad")) if x.kind == "grad" else x for x in levels]


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each level sees it, from the innermost transform to plain autograd."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor
        tensor = _functorch.get_unwrapped(tensor)
    yield tensor


def unwrapped(tensor: Tensor, levels: list[Level]) -> Unwrapped:
    *wrappers, values = _layers(tensor)
    by_level = {_functorch.maybe_get_level(wrapper): wrapper for wrapper in wrappers}
    batch_dims = {
        number: _functorch.maybe_get_bdim(wrapper)
        for number, wrapper in by_level.items()
        if _functorch.is_batchedtensor(wrapper)
    }
    may_have_a_tangent = any(level.kind == "jvp" and level.number in by_level for level in levels)
    with torch._C.DisableTorchFunction():  # a mode may answer for a converted copy
        is_tracked = may_have_a_tangent or any(x.requires_grad for x in (*wrappers, values))
    return Unwrapped(values, batch_dims, is_tracked)


def backward_nodes(tensor: Tensor) -> list[Any]:
    """Its `grad_fn` at every level, since each keeps a graph of its own."""
    return [layer.grad_fn for layer in _layers(tensor) if layer.grad_fn is not None]
