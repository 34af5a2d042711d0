"""Reading the dispatcher's tables, and watching what reaches vmap's part of them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batch_rules import gate
from batch_rules import internals as rules_internals
from vmap_conformance._torch.private import private
from vmap_conformance._torch.python_backend import prepare_backend_for_modes

_BATCHED = "FuncTorchBatched"
_KEYS = (_BATCHED, "FuncTorchVmapMode", "FuncTorchDynamicLayerFrontMode")
_key_excluded = private("torch._C", "_SetExcludeDispatchKeyGuard")


class KernelCall(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]  # less the trailing ones that have their default value
    kwargs: dict[str, Any]
    output: Any  # None if it raised


class AroundKernels(TorchDispatchMode):
    """Hands `around` each kernel call that is left once composite ops are taken apart."""

    supports_higher_order_operators = True  # such as `cond`, which counts as one kernel

    def __init__(self, around: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        prepare_backend_for_modes()
        self._around = around

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding from dynamo would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Forward mode's zero tangents have no memory. A mode turns off the key that stands in for
        # it, and an op such as `mul.Scalar` would then read a null pointer.
        with _key_excluded(torch.DispatchKey.ZeroTensor, False):
            return self._around(func, args, kwargs or {})


class KernelRecorder(AroundKernels):
    def __init__(self) -> None:
        self.calls: list[KernelCall] = []
        super().__init__(partial(_recorded, self.calls))


def _recorded(calls: list[KernelCall], kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    output = None
    try:
        output = kernel(*args, **kwargs)
    finally:
        calls.append(KernelCall(kernel, args, kwargs, output))
    return output


def aten_overloads() -> list[str]:
    names = private("torch._C", "_dispatch_get_all_op_names")()
    return sorted(name for name in names if name.startswith("aten::"))


def _has_kernel(name: str, key: str) -> bool:
    """The kernels of `batch_rules` stay registered, but count only while they are on."""
    if (name, key) in rules_internals.overrides and not gate.is_open():
        return rules_internals.torch_has_kernel(name, key)
    return private("torch._C", "_dispatch_has_kernel_for_dispatch_key")(name, key)


def _operator(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def batching_support(name: str) -> str:
    """`rule`, `decomposition`, `fallback` or `nothing`. Valid once a vmap has run."""
    if _has_kernel(name, "FuncTorchBatchedDecomposition"):
        return "decomposition"
    if any(_has_kernel(name, key) for key in _KEYS):
        return "rule"
    return "fallback" if _can_loop_over(_operator(name)._schema) else "nothing"


def runs_on(name: str, device: str) -> bool:
    key = private("torch._C", "_dispatch_key_for_device")(torch.device(device).type)
    composite = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
    return any(_has_kernel(name, k) for k in (key, *composite, f"{composite[1]}NonFunctional"))


def _can_loop_over(schema: Any) -> bool:
    """The fallback takes no lists, returns only tensors, and knows no aliasing but in place."""
    types = [str(argument.type) for argument in schema.arguments]
    if any("List[" in kind and "Tensor" in kind for kind in types):
        return False
    if not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        return False
    aliases = [argument.alias_info for argument in schema.arguments]
    is_in_place = bool(aliases) and aliases[0] is not None and aliases[0].is_write
    return any("Tensor" in kind for kind in types) and not any(aliases[is_in_place:])


@contextmanager
def noting_batched_calls(note: Callable[[str], None]) -> Iterator[None]:
    """Calls `note` with each overload that gets a batched tensor, and then runs it as before.

    An overload that takes no tensor, such as `rand`, is noted whenever it runs inside vmap.
    """
    library = torch.library.Library("aten", "IMPL")

    def watch(name: str, key: str) -> None:
        stock = rules_internals.registered_kernel(name, key)

        types = [str(argument.type) for argument in _operator(name)._schema.arguments]
        takes_no_tensor = not any("Tensor" in kind for kind in types)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if keys.has(getattr(torch.DispatchKey, _BATCHED)) or takes_no_tensor:
                note(name)
            # A Python number in a Tensor argument arrives as a number, which `call_boxed` rejects.
            args = tuple(
                torch.tensor(x) if kind == "Tensor" and isinstance(x, int | float | complex) else x
                for x, kind in zip(args, types)
            )
            return stock.call_boxed(keys, *args, **kwargs)

        library.impl(_operator(name), kernel, key, with_keyset=True, allow_override=True)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in aten_overloads():
                # A kernel on an earlier key may never pass the call on.
                for key in [_BATCHED, *(key for key in _KEYS[1:] if _has_kernel(name, key))]:
                    watch(name, key)
        yield
    finally:
        library._destroy()
        # Under a dispatch mode torch calls the newest Python kernel, even if it was destroyed.
        for (name, key), ours in list(rules_internals.overrides.items()):
            rules_internals.override(name, key, ours.call_boxed)
