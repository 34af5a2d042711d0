"""Sees each call that Python code makes of a torch function, an op or an autograd.Function."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vmap_conformance._torch.hooks import replacing
from vmap_conformance._torch.levels import is_under_a_transform
from vmap_conformance._torch.private import private

# Given the function, its arguments and its keywords, and a function that makes the call.
OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_AUTOGRAD = "torch.autograd.function"
# From torch 2.14 it is in C++, where a call outside the transforms shows nowhere.
_NATIVE_APPLY = vars(torch.autograd.Function)["apply"]


@contextmanager
def watching_calls(on_call: OnCall) -> Iterator[None]:
    """Calls that a watched call makes in its turn are not seen."""
    watch = _Watch(on_call)
    with ExitStack() as stack:
        stack.enter_context(_with_apply_in_python())
        stack.enter_context(_watching_autograd_functions(watch))
        stack.enter_context(replacing("torch.overrides", "has_torch_function", _as_if_unwatched))
        stack.enter_context(watch)
        yield


def with_functions_in_sight(run: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """A native `apply` that was bound before the watch shows only under a transform.

    So this adds an idle one, which plain autograd sees through.
    """
    if isinstance(_NATIVE_APPLY, classmethod) or is_under_a_transform():
        return run()
    is_grad_enabled = torch.is_grad_enabled()

    def beside(idle: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.set_grad_enabled(is_grad_enabled):
            return idle, run()

    returned: Any = torch.func.vjp(beside, torch.zeros(()), has_aux=True)
    return returned[-1]


class _Watch(TorchFunctionMode):
    def __init__(self, on_call: OnCall) -> None:
        super().__init__()
        self._on_call = on_call
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # dynamo traces into a mode
            return func(*args, **(kwargs or {}))
        return self.see(func, func, args, kwargs or {})

    def see(self, shown: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        self._is_inside = True
        try:
            return self._on_call(shown, args, kwargs, partial(function, *args, **kwargs))
        finally:
            self._is_inside = False


def _as_if_unwatched(original: Callable[[Any], bool], operands: Any) -> bool:
    """Attention modules leave their fast path under any mode, and would then call other ops."""
    if not isinstance(private("torch.overrides", "_get_current_function_mode")(), _Watch):
        return original(operands)
    with private("torch.overrides", "_pop_mode_temporarily")():
        return original(operands)


@contextmanager
def _with_apply_in_python() -> Iterator[None]:
    function = torch.autograd.Function
    if isinstance(vars(function)["apply"], classmethod):
        yield
        return

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private("torch._C", "_are_functorch_transforms_active")():
            return _NATIVE_APPLY(cls, *args, **kwargs)
        return super(function, cls).apply(*args, **kwargs)

    function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        function.apply = _NATIVE_APPLY  # type: ignore[method-assign]


@contextmanager
def _watching_autograd_functions(watch: _Watch) -> Iterator[None]:
    """Patches the two ways on from `Function.apply`, since programs bind `apply` itself early."""
    base = private(_AUTOGRAD, "_SingleLevelFunction")
    earlier = vars(base).get("apply")

    def under_transforms(original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return watch.see(cls.apply, partial(original, cls), args, kwargs)

    def plainly(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = MethodType(earlier.__func__, cls) if earlier else super(base, cls).apply
        return watch.see(cls.apply, original, args, kwargs)

    base.apply = classmethod(plainly)
    try:
        with replacing(_AUTOGRAD, "custom_function_call", under_transforms):
            yield
    finally:
        if earlier:
            base.apply = earlier
        else:
            del base.apply
