"""Every use of private torch API. `tests/batch_rules/test_internals.py` holds the contracts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
        _get_dispatch_mode,
        _is_any_autocast_enabled,
        _len_torch_dispatch_stack,
        _TorchDispatchModeKey,
    )
    from torch._functorch import vmap as vmap_module
    from torch._ops import OpOverload
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import _broadcast_to_and_flatten as broadcast_to_leaves
    from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

    current_level = _functorch.current_level
    unwrap = _functorch._unwrap_batched
    wrap = _functorch._add_batch_dim
    is_batched = _functorch.is_batchedtensor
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
_TRACING_MODES = [getattr(_TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def can_read_values() -> bool:
    """Not under a tracer, whose tensors stand for others, nor while writes are pending."""
    if _len_torch_dispatch_stack() and any(map(_get_dispatch_mode, _TRACING_MODES)):
        return False
    return _Transform.Functionalize not in _transforms()


def _transforms() -> list[Any]:
    return [layer.key() for layer in _functorch.get_interpreter_stack() or ()]


def is_under_vmap() -> bool:
    return _Transform.Vmap in _transforms()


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
    return [names[kind] for kind in _transforms() if kind in names]


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Also outside dispatch modes, so that a counter of operations misses what happens here."""
    modes = _disable_current_modes() if _len_torch_dispatch_stack() else nullcontext()
    with modes, _DisableFuncTorch(), _ExcludeDispatchKeyGuard(_VMAP_MODE), torch.no_grad():
        yield


def peel(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor under all wrappers, and its batch dims from the outermost vmap in."""
    dims: list[int] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if is_batched(tensor):
            dims.insert(0, _functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dims


def _layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and each that it wraps."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def lacks_memory(tensor: Tensor) -> bool:
    """Forward mode stands for a missing tangent with zeros that kernels must not read."""
    return tensor._is_zerotensor()


def is_batched_at(tensor: Tensor, level: int) -> bool:
    return any(is_batched(x) and _functorch.maybe_get_level(x) == level for x in _layers(tensor))


def is_tracked(*values: Any) -> bool:
    """Whether plain autograd, outside all transforms, follows any of these."""
    tensors = (value for value in values if isinstance(value, Tensor))
    return torch.is_grad_enabled() and any(peel(tensor)[0].requires_grad for tensor in tensors)


def is_tracked_outside(tensor: Tensor, level: int) -> bool:
    """Whether plain autograd, or a transform around this level, follows the tensor."""
    return any(x.requires_grad and _functorch.maybe_get_level(x) < level for x in _layers(tensor))


def holds(condition: Callable[[], Tensor]) -> bool:
    """Whether it is known to be true in every entry of every lane."""
    if not can_read_values():
        return False
    truths, _ = peel(condition())
    with outside_transforms():
        return not truths.is_meta and bool(truths.all())


def is_known_within(index: Tensor, size: int) -> bool:
    """Whether every lane's entries lie in range(size). It looks at them, so tracing cannot tell."""
    if not can_read_values() or index.is_meta:
        return False
    with _DisableFuncTorch():
        values, _ = peel(index)
        low, high = values.aminmax() if values.numel() else (0, -1)
        return int(low) >= 0 and int(high) < size


def uncounted_writes(tensor: Tensor) -> Any:
    """A context in which writing to the tensor does not invalidate a graph that holds it."""
    if peel(tensor)[0].is_inference():  # which counts none anyway
        return nullcontext()
    return torch.autograd._unsafe_preserve_version_counter((tensor, peel(tensor)[0]))
