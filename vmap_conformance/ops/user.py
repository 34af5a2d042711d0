"""Makes an op from a user's callable."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vmap_conformance.errors import UsageError, one_line
from vmap_conformance.internals.autograd import is_inside_custom_function
from vmap_conformance.internals.pytree import tree_leaves, tree_map
from vmap_conformance.ops.op import Example, Function, Op
from vmap_conformance.ops.opinfo import dim_positions, from_opinfo
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.sample import is_inexact
from vmap_conformance.records.target import DEFAULT_DTYPE

_TRAITS = Trait.USERS_OWN | Trait.NEEDS_STRIDES


def from_own_opinfo(info: Any, device: str, dtype_name: str) -> Op:
    op = from_opinfo(info, device, dtype_name)
    return replace(op, traits=op.traits | _TRAITS, pinned={})


def from_entry(name: str, fn: Function, sampler: Function, device: str, dtype_name: str) -> Op:
    """`sampler` returns the arguments of one call, or yields those of several."""
    dtype = getattr(torch, dtype_name)

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        # Under the default dtype the samples stay as their author drew them.
        keeps_dtype = dtype_name == DEFAULT_DTYPE or not is_inexact(leaf)
        return leaf.to(device, leaf.dtype if keeps_dtype else dtype)

    def examples() -> Iterator[Example]:
        drawn = sampler()
        for call in drawn if inspect.isgenerator(drawn) else [drawn]:
            yield Example(*tree_map(moved, _as_call(call)))

    return replace(from_callable(name, fn, examples), device=device)


def _as_call(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if hasattr(call, "input") and hasattr(call, "kwargs"):  # a SampleInput
        return (call.input, *call.args), call.kwargs
    return as_arguments(call), {}


def as_arguments(args: Any) -> tuple[Any, ...]:
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def from_callable(name: str, fn: Function, examples: Callable[[], Iterable[Example]]) -> Op:
    """The op for a function or module. It works on copies, and raises if an example fails."""
    call, state = _as_function(fn)

    def draw(requires_grad: bool) -> list[Example]:
        try:
            drawn = [(example.args, example.kwargs) for example in examples()]
        except Exception as error:
            raise UsageError(f"drawing an example for {name} raised {one_line(error)}") from error
        return [Example(*tree_map(_copied, ((*state, *args), kwargs))) for args, kwargs in drawn]

    watch = _StopGradientWatch()
    first = draw(False)
    for example in first:
        try:
            with watch:
                call(*example.args, **example.kwargs)
        except Exception as error:
            raise UsageError(f"{name} fails on its example: {one_line(error)}") from error
    leaves = chain.from_iterable(tree_leaves((e.args, e.kwargs)) for e in first)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors:
        raise UsageError(f"the example for {name} holds no tensor, so there is nothing to batch")
    return Op(
        name,
        call,
        draw,
        dtype=next((t for t in tensors if is_inexact(t)), tensors[0]).dtype,
        device=str(tensors[0].device),
        traits=_TRAITS | (Trait.OWN_DERIVATIVE if watch.stops_gradients else Trait.NONE),
        dim_arguments=frozenset() if state else dim_positions(fn) or None,
        max_elements=None,
    )


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _as_function(fn: Function) -> tuple[Function, tuple[dict[str, Tensor], ...]]:
    """For a module: a function whose first argument is its state, and that state.

    With the state as an argument like any other, batching it alone is an ensemble, and batching
    the rest gives per-sample gradients.
    """
    if not isinstance(fn, nn.Module):
        return fn, ()
    module = copy.deepcopy(fn)

    def call(state: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(module, state, args, kwargs)

    return call, (dict(chain(module.named_parameters(), module.named_buffers())),)


class _StopGradientWatch(TorchFunctionMode):
    """Notices a function that means its gradient to differ from its derivative."""

    stops_gradients = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_inside_custom_function():
            name = getattr(getattr(func, "__self__", func), "__name__", "")
            self.stops_gradients |= name in ("detach", "data") or not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))
