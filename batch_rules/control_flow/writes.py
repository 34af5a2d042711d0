"""Keeps the writes of an abandoned run out of the caller's tensors.

The first run is given the caller's tensors, as by `torch.vmap`, and saves each before it is written
to. Later runs are given copies, which are written back once every run has finished.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from batch_rules.control_flow import internals
from batch_rules.control_flow.batch import Batch
from batch_rules.control_flow.internals import memory_of, version_of
from batch_rules.control_flow.stops import InOrder, NeedsCopies

ByMemory = dict[torch.UntypedStorage | None, list[Tensor]]


class Arguments:
    """The caller's tensors, by the memory that they lie in. Most functions never need this."""

    def __init__(self, batch: Batch, func: Callable[..., Any]) -> None:
        self.batch, self._func = batch, func

    @cached_property
    def batched(self) -> ByMemory:
        return _by_memory([x for x, _ in self.batch.batched()])

    @cached_property
    def shared(self) -> ByMemory:
        return _by_memory(list(self.batch.shared(self._func)))

    def at(self, memory: torch.UntypedStorage | None) -> list[Tensor]:
        return [*self.batched.get(memory, ()), *self.shared.get(memory, ())]


class Originals:
    """The writes of a run on the caller's own tensors."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.batch = arguments, arguments.batch
        self.has_shared_write = False
        self._is_recorded = internals.are_writes_recorded()
        self._saved: dict[torch.UntypedStorage | None, list[_Saved]] = {}
        self._versions = self.batch.versions()

    def before_write(self, target: Tensor, sources: Sequence[Tensor]) -> None:
        memory = memory_of(target)
        if self.arguments.at(memory):
            if not self._can_be_undone(sources):
                raise NeedsCopies
            self.has_shared_write |= memory in self.arguments.shared
            self._save(memory)

    def before_opaque_call(self, operands: Sequence[Tensor]) -> None:
        if self._can_be_undone(operands):
            for memory in map(memory_of, operands):
                if memory in self.arguments.batched:
                    self._save(memory)

    def undo(self) -> None:
        with internals.on_plain_tensors():
            for saved in self._saved.values():
                for each in saved:
                    each.restore()
        if self.batch.versions() != self._versions:
            raise RuntimeError(
                "batch_rules.vmap must run the function again, but it wrote to an argument in code "
                "that cannot be watched, such as TorchScript, a hook or an autograd.Function. "
                "Clone the argument before writing to it."
            )

    def pending(self) -> list[Callable[[], None]]:
        return []

    def _can_be_undone(self, sources: Sequence[Tensor]) -> bool:
        """Values can be put back, but not the history that autograd keeps of them."""
        return not (self._is_recorded or any(map(internals.is_tracked, sources)))

    def _save(self, memory: torch.UntypedStorage | None) -> None:
        if memory not in self._saved:
            with internals.on_plain_tensors():
                self._saved[memory] = [_Saved(x) for x in self.arguments.at(memory)]


class Copies:
    """The writes of a run on copies of some lanes."""

    has_shared_write = False  # such a write stops the run

    def __init__(self, arguments: Arguments, lanes: Sequence[int]) -> None:
        self.arguments, self._lanes = arguments, lanes
        self.batch = arguments.batch.copy_of(lanes)
        # The function may reshape what it is given in place, so these views are set aside.
        self._copies = [x.view_as(x) for x, _ in self.batch.batched()]
        self._versions = [version_of(x) for x in self._copies]
        self._written: set[int] = set()

    @cached_property
    def _positions(self) -> dict[torch.UntypedStorage | None, int]:
        return {memory_of(x): position for position, x in enumerate(self._copies)}

    def before_write(self, target: Tensor, sources: Sequence[Tensor]) -> None:
        memory = memory_of(target)
        if self.arguments.at(memory):
            raise InOrder
        if memory is not None and (position := self._positions.get(memory)) is not None:
            original, _ = self.arguments.batch.batched()[position]
            if len(self.arguments.at(memory_of(original))) > 1:  # its copy has lost an alias
                raise InOrder
            self._written.add(position)

    def before_opaque_call(self, operands: Sequence[Tensor]) -> None:
        """Nothing needs saving, and the versions will show a write."""

    def undo(self) -> None:
        """The copies are simply dropped."""

    def pending(self) -> list[Callable[[], None]]:
        """For each copy that was written to, a function that writes it back."""
        return [
            partial(self.arguments.batch.write_back, position, self._lanes, copy)
            for position, (copy, version) in enumerate(zip(self._copies, self._versions))
            if position in self._written or version_of(copy) != version
        ]


class _Saved:
    """A tensor's values, shape and version."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = internals.plain(tensor)
        self._alias = self._tensor.detach()
        distinct = [slice(None) if stride else slice(1) for stride in self._alias.stride()]
        self._entries = self._alias[(*distinct, ...)]  # an expanded tensor refuses `copy_`
        self._values = self._entries.clone()
        self._version = version_of(tensor)

    def restore(self) -> None:
        tensor, alias = self._tensor, self._alias
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            self._entries.copy_(self._values)
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):
                tensor.as_strided_(alias.shape, alias.stride(), alias.storage_offset())
        if self._version is not None:
            internals.set_versions((tensor,), (self._version,))


def _by_memory(tensors: Sequence[Tensor]) -> ByMemory:
    found: ByMemory = {}
    with internals.unobserved():
        for tensor in tensors:
            if (memory := memory_of(tensor)) is not None:
                found.setdefault(memory, []).append(tensor)
    return found
