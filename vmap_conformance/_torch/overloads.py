"""Seeing the overloads that a plain call goes through, composite ones included."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vmap_conformance._torch.private import private

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class OverloadRecorder(TorchDispatchMode):
    """Autograd takes composite ops apart before a mode sees them, except under `inference_mode`."""

    def __init__(self) -> None:
        super().__init__()
        self.outermost: set[str] = set()
        self.all: set[str] = set()
        self._depth = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding from dynamo would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name(), kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self.all.add(name)
        if not self._depth:
            self.outermost.add(name)
        # Where an op has a kernel of its own as well, torch prefers that.
        if not func.has_kernel_for_dispatch_key(_COMPOSITE) or _has_own_kernel(func):
            return func(*args, **kwargs)
        self._depth += 1
        try:
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            self._depth -= 1


def _has_own_kernel(func: Any) -> bool:
    has_kernel = private("torch._C", "_dispatch_has_kernel_for_dispatch_key")
    return has_kernel(func.name(), "CPU") or not has_kernel(func.name(), _COMPOSITE.name)


def overloads_of(call: Callable[[], object]) -> OverloadRecorder:
    """What `call` reaches before it returns or raises."""
    recorder = OverloadRecorder()
    with suppress(Exception), torch.inference_mode(), recorder:
        call()
    return recorder


def only_arranges_data(name: str) -> bool:
    """Whether the overload is a view, or makes a tensor from nothing."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    takes_tensors = any("Tensor" in str(argument.type) for argument in operator._schema.arguments)
    return operator.is_view or not takes_tensors
