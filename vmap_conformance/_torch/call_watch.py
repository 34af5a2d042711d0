"""Watches the calls that Python code makes of torch functions, ops and autograd.Functions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FrameType, MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vmap_conformance._torch.hooks import replacing
from vmap_conformance._torch.levels import is_under_a_transform
from vmap_conformance._torch.private import private

# Gets the function, its args, its kwargs, and `proceed`, which makes the call. Returns the output.
OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_AUTOGRAD = "torch.autograd.function"
# From torch 2.14 `apply` is written in C++, and calls nothing in Python outside a transform.
_NATIVE_APPLY = vars(torch.autograd.Function)["apply"]


@contextmanager
def watching_calls(on_call: OnCall, look_inside: bool = False) -> Iterator[None]:
    """Sends each call in the block through `on_call`, but not the calls that this one makes.

    With `look_inside`, the calls inside an autograd.Function are seen too, and attention modules
    call their ops one by one, in place of their fused kernel.
    """
    watcher = _Watcher(on_call, look_inside)
    with ExitStack() as stack:
        stack.enter_context(_with_apply_in_python())
        stack.enter_context(_watching_autograd_functions(watcher))
        if not look_inside:
            hidden = replacing("torch.overrides", "has_torch_function", _as_if_unwatched)
            stack.enter_context(hidden)
        stack.enter_context(watcher)
        yield


@contextmanager
def profiling_calls(note: Callable[[Any], None]) -> Iterator[None]:
    """Gives `note` each builtin that is called, and the code of each Python function.

    Unlike `watching_calls`, this sees any function at any depth, but not its arguments.
    """

    def on_event(frame: FrameType, event: str, builtin: Any) -> None:
        if event in ("call", "c_call"):
            note(frame.f_code if event == "call" else builtin)

    profiler = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        # cProfile is no callable, and must be switched on again by its own method.
        getattr(profiler, "enable", lambda: sys.setprofile(profiler))()


@contextmanager
def watching_forward(function: Any, on_call: OnCall) -> Iterator[None]:
    """Sees the calls of one autograd.Function, even through a C++ `apply` bound earlier."""
    forward = function.forward
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context

    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return on_call(function.apply, args[takes_ctx:], kwargs, partial(forward, *args, **kwargs))

    with mock.patch.object(function, "forward", staticmethod(watched)):
        yield


def with_functions_in_sight(run: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Runs `run` so that every autograd.Function in it can be watched.

    A C++ `apply` that a program bound earlier can be watched only under a transform. So this adds
    a `vjp` by a dummy input, which changes nothing for plain autograd.
    """
    if isinstance(_NATIVE_APPLY, classmethod) or is_under_a_transform():
        return run()
    is_grad_enabled = torch.is_grad_enabled()

    def beside(idle: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.set_grad_enabled(is_grad_enabled):
            return idle, run()

    returned: Any = torch.func.vjp(beside, torch.zeros(()), has_aux=True)
    return returned[-1]


class _Watcher(TorchFunctionMode):
    def __init__(self, on_call: OnCall, look_inside: bool) -> None:
        super().__init__()
        self._on_call = on_call
        self._look_inside = look_inside
        self._is_inside = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # dynamo traces into a mode
            return func(*args, **(kwargs or {}))
        return self.see(func, func, args, kwargs or {})

    def see(self, shown: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_inside:
            return function(*args, **kwargs)
        self._is_inside = not self._look_inside
        try:
            return self._on_call(shown, args, kwargs, partial(function, *args, **kwargs))
        finally:
            self._is_inside = False


def _as_if_unwatched(original: Callable[[Any], bool], operands: Any) -> bool:
    """Attention modules leave their fast path under any mode, and would then call other ops."""
    if not isinstance(private("torch.overrides", "_get_current_function_mode")(), _Watcher):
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
def _watching_autograd_functions(watcher: _Watcher) -> Iterator[None]:
    """Patches the two functions that `apply` calls, since a program may have bound it earlier."""
    base = private(_AUTOGRAD, "_SingleLevelFunction")
    earlier = vars(base).get("apply")

    def under_transforms(original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        return watcher.see(cls.apply, partial(original, cls), args, kwargs)

    def plainly(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = MethodType(earlier.__func__, cls) if earlier else super(base, cls).apply
        return watcher.see(cls.apply, original, args, kwargs)

    base.apply = classmethod(plainly)
    try:
        with replacing(_AUTOGRAD, "custom_function_call", under_transforms):
            yield
    finally:
        if earlier:
            base.apply = earlier
        else:
            del base.apply
