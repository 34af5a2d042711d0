"""The private torch API that only this package uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals

try:
    from torch._C import (
        DisableTorchFunction,
        _DisableFuncTorch,
        _functorch,
    )
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

    process_inputs = internals.vmap_module._process_batched_inputs
    check_out_dims = internals.vmap_module._check_out_dims_is_int_or_int_pytree
    name_of = internals.vmap_module._get_name
    set_versions = torch._C._autograd._unsafe_set_version_counter
except (ImportError, AttributeError) as error:
    raise ImportError(f"batch_rules does not know torch {torch.__version__}: {error}") from None

unobserved = DisableTorchFunction
untransformed = _DisableFuncTorch
is_tracing = internals.is_tracing


@contextmanager
def on_plain_tensors() -> Iterator[None]:
    """No transform, mode or autograd sees what happens here."""
    with unobserved(), internals.outside_transforms():
        yield


def flat_vmap(*args: Any) -> Any:
    """`torch.vmap` on checked arguments. The rules replace it while they are on."""
    return internals.vmap_module._flat_vmap(*args)


def batch_levels(tensor: Tensor) -> list[int]:
    """The levels of the vmaps that batch the tensor, from the outermost in."""
    levels: list[int] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.insert(0, _functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return levels


def plain(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def memory_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Views and wrappers of one tensor give the same object."""
    tensor = plain(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written to. Inference tensors do not count."""
    tensor = plain(tensor)
    return None if tensor.is_inference() else tensor._version


def are_writes_recorded() -> bool:
    """Whether forward mode, or a transform other than vmap, keeps its own account of a write."""
    return torch.autograd.forward_ad._current_level >= 0 or not has_only_vmaps_within(0)


def is_tracked(tensor: Tensor) -> bool:
    """Whether plain autograd, outside every transform, records what is done to it."""
    return torch.is_grad_enabled() and plain(tensor).requires_grad


def depth() -> int:
    """How many transforms are in force, which is also the level of the innermost."""
    return len(_functorch.get_interpreter_stack() or ())


def has_only_vmaps_within(level: int) -> bool:
    layers = _functorch.get_interpreter_stack() or []
    return all(layer.key() == _functorch.TransformType.Vmap for layer in layers[level:])


def is_opaque(func: Callable[..., Any]) -> bool:
    """Whether it runs Python code that a mode does not see, as an `autograd.Function` does."""
    return HigherOrderOperator in type(func).__mro__  # `isinstance` is slow for an abstract class


def declared_writes(func: Callable[..., Any]) -> set[tuple[int, str]] | None:
    """The position and name of each argument that a `torch.ops` operator may write to."""
    if isinstance(func, OpOverloadPacket):
        overloads = [getattr(func, name) for name in func.overloads()]
    elif isinstance(func, OpOverload):
        overloads = [func]
    else:
        return None
    return {
        (-1 if argument.kwarg_only else position, argument.name)
        for overload in overloads
        for position, argument in enumerate(internals.arguments_of(overload))
        if argument.alias_info and argument.alias_info.is_write
    }
