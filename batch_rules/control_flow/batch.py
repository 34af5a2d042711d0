"""The arguments of one call, and the ways to take some of their lanes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from types import FunctionType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor

from batch_rules.control_flow import internals
from batch_rules.internals import tree_unflatten

_MAX_NESTED_OBJECTS = 3  # a cache of layers, each with its keys and values, needs two
_OPAQUE = (int, float, str, NoneType, type, FunctionType, ModuleType)


@dataclass(frozen=True)
class Batch:
    size: int
    dims: list[int | None]
    leaves: list[Any]
    structure: Any
    kwargs: dict[str, Any]

    def call(self, func: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        args = leaves if self._is_flat else tree_unflatten(leaves, self.structure)
        return func(*args, **self.kwargs)

    @cached_property
    def _is_flat(self) -> bool:
        """A pytree costs more to rebuild than a small lane does to run."""
        return self.structure.num_nodes == len(self.leaves) + 1

    def batched(self) -> list[tuple[Tensor, int]]:
        return [(x, dim) for x, dim in zip(self.leaves, self.dims) if dim is not None]

    def shared(self, func: Callable[..., Any]) -> Iterator[Tensor]:
        """The tensors that all lanes are given, also within a module or another object."""
        unbatched = [x for x, dim in zip(self.leaves, self.dims) if dim is None]
        return _tensors_within([getattr(func, "__self__", func), unbatched, self.kwargs])

    def versions(self) -> list[int | None]:
        with internals.unobserved():
            return [internals.version_of(x) for x in self.leaves if isinstance(x, Tensor)]

    def lane(self, lane: int) -> list[Any]:
        return [x if dim is None else x.select(dim, lane) for x, dim in zip(self.leaves, self.dims)]

    def view_of(self, start: int, size: int) -> "Batch":
        return replace(self, size=size, leaves=self._map(lambda x, dim: x.narrow(dim, start, size)))

    def copy_of(self, lanes: Sequence[int]) -> "Batch":
        index = torch.tensor(lanes, device="cpu")
        leaves = self._map(lambda x, dim: x.index_select(dim, index.to(x.device)))
        return replace(self, size=len(lanes), leaves=leaves)

    def write_back(self, position: int, lanes: Sequence[int], copy: Tensor) -> None:
        """Gives the batched tensor at this position what was written to a copy of its lanes."""
        original, dim = self.batched()[position]
        # A leaf that requires grad can only have been written to with autograd off.
        is_leaf = original.is_leaf and original.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
            original[(slice(None),) * dim + (list(lanes),)] = copy

    def _map(self, take: Callable[[Tensor, int], Tensor]) -> list[Any]:
        return [x if dim is None else take(x, dim) for x, dim in zip(self.leaves, self.dims)]


def _tensors_within(roots: list[Any]) -> Iterator[Tensor]:
    """Submodules are followed to any depth. Other objects may refer to the whole program."""
    pending, seen = deque((x, _MAX_NESTED_OBJECTS) for x in roots), set[int]()
    while pending:
        x, depth = pending.popleft()
        if isinstance(x, _OPAQUE) or id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Tensor):
            if not torch.nn.parameter.is_lazy(x):
                yield x
        elif isinstance(x, torch.nn.Module):
            pending += ((y, depth) for y in (*x.parameters(), *x.buffers()))
        elif isinstance(x, dict | list | tuple):
            pending += ((y, depth) for y in (x.values() if isinstance(x, dict) else x))
        elif depth:
            pending += ((y, depth - 1) for y in _attributes_of(x))


def _attributes_of(x: Any) -> list[Any]:
    if isinstance(x, partial):
        return [getattr(x.func, "__self__", x.func), x.args, x.keywords]
    if is_dataclass(x):  # it may have slots
        return [getattr(x, field.name, None) for field in fields(x)]
    return list(getattr(x, "__dict__", {}).values())
