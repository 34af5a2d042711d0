"""Every use of private torch API. `tests/batch_rules/test_internals.py` holds the contracts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

try:
    from torch._C import (
        DispatchKey,
        DispatchKeySet,
        _DisableFuncTorch,
        _dispatch_has_kernel_for_dispatch_key,
        _ExcludeDispatchKeyGuard,
        _functorch,
        _is_any_autocast_enabled,
        _len_torch_dispatch_stack,
    )
    from torch._functorch import vmap as vmap_module
    from torch._ops import OpOverload
    from torch.utils._pytree import _broadcast_to_and_flatten as broadcast_to_leaves
    from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

    current_level = _functorch.current_level
    unwrap = _functorch._unwrap_batched
    wrap = _functorch._add_batch_dim
    is_batched = _functorch.is_batchedtensor
    _is_fallback_enabled = _functorch._is_vmap_fallback_enabled  # type: ignore[attr-defined]
    _set_fallback_enabled = _functorch._set_vmap_fallback_enabled  # type: ignore[attr-defined]
except (ImportError, AttributeError) as error:
    raise ImportError(f"batch_rules does not know torch {torch.__version__}: {error}") from None

__all__ = [
    "OpOverload",
    "broadcast_to_leaves",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "vmap_module",
]

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
BATCHED = "FuncTorchBatched"
FRONT = "FuncTorchDynamicLayerFrontMode"

below_this_level = partial(_ExcludeDispatchKeyGuard, DispatchKeySet(DispatchKey.FuncTorchBatched))
is_autocast_on = _is_any_autocast_enabled
_VMAP_MODE = DispatchKeySet(DispatchKey.FuncTorchVmapMode)
_Transform = _functorch.TransformType


def is_tracing() -> bool:
    """Whether tensors may be fake, as under torch.compile."""
    return _len_torch_dispatch_stack() > 0


def finish_torchs_registrations() -> None:
    """The first vmap of a process registers decompositions, over any rule that is there."""
    torch.vmap(lambda x: x)(torch.zeros(1, device="cpu"))


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def has_own_rule(op: OpOverload) -> bool:
    """Whether torch batches the op itself. Only meaningful while no rule is installed for it."""
    keys = (BATCHED, "FuncTorchBatchedDecomposition")
    return any(_dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def has_autocast_policy(op: OpOverload, device: str) -> bool:
    key = f"Autocast{device.upper()}"
    return hasattr(DispatchKey, key) and _dispatch_has_kernel_for_dispatch_key(op.name(), key)


def arguments_of(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def run_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ kernel that defines the op in terms of others."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def derivative_modes() -> list[str]:
    """`forward` or `reverse` for each derivative being taken around the running op."""
    names = {_Transform.Jvp: "forward", _Transform.Grad: "reverse"}
    stack = _functorch.get_interpreter_stack() or ()
    return [names[layer.key()] for layer in stack if layer.key() in names]


@contextmanager
def outside_transforms() -> Iterator[None]:
    with _DisableFuncTorch(), _ExcludeDispatchKeyGuard(_VMAP_MODE), torch.no_grad():
        yield


@contextmanager
def without_fallback() -> Iterator[None]:
    was_enabled = _is_fallback_enabled()
    _set_fallback_enabled(False)
    try:
        yield
    finally:
        _set_fallback_enabled(was_enabled)


def peel(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor under all wrappers, and its batch dims from the outermost vmap in."""
    dims: list[int] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if is_batched(tensor):
            dims.insert(0, _functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dims


def is_known_within(index: Tensor, size: int) -> bool:
    """Whether every lane's entries lie in range(size). It looks at them, so tracing cannot tell."""
    if is_tracing() or index.is_meta:
        return False
    with _DisableFuncTorch():
        values, _ = peel(index)
        low, high = values.aminmax() if values.numel() else (0, -1)
        return int(low) >= 0 and int(high) < size


def uncounted_writes(tensor: Tensor) -> Any:
    """A context in which writing to the tensor does not invalidate a graph that holds it."""
    return torch.autograd._unsafe_preserve_version_counter((tensor, peel(tensor)[0]))
