"""Keeps abandoned runs from changing what is drawn."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Generator, Tensor

from batch_rules.control_flow import internals
from batch_rules.control_flow.calls import Kwargs, tensors_in
from batch_rules.patches import HiddenMode


class Checkpoint:
    """The states of torch's default generators, and of any other that is noted before it draws."""

    def __init__(self) -> None:
        self._states: dict[Generator, Tensor] = {}
        self.note(torch.default_generator)
        for generator in torch.cuda.default_generators:  # none until CUDA is in use
            self.note(generator)

    def note(self, generator: Any) -> None:
        if isinstance(generator, Generator) and generator not in self._states:
            with internals.unobserved(), internals.untransformed():
                self._states[generator] = generator.get_state()

    def include(self, later: "Checkpoint") -> None:
        self._states = later._states | self._states

    def now(self) -> "Checkpoint":
        """The present states of the same generators."""
        present = Checkpoint()
        for generator in self._states:
            present.note(generator)
        return present

    def has_moved(self) -> bool:
        with internals.unobserved(), internals.untransformed():
            return not all(g.get_state().equal(state) for g, state in self._states.items())

    def restore(self) -> None:
        with internals.unobserved(), internals.untransformed():
            for generator, state in self._states.items():
                generator.set_state(state)


class SameDraws(HiddenMode):
    """Starts every run from one state, as `randomness="same"` asks.

    As a mode, it notes the generators of a lane that runs apart.
    """

    def __init__(self) -> None:
        super().__init__()
        self.start = Checkpoint()
        self._end: Checkpoint | None = None

    def rewind(self) -> None:
        if self.start.has_moved():
            self._end = self.start.now()
            self.start.restore()

    def move_on(self) -> None:
        """Later draws must be new ones, even if the last lane's branch drew nothing."""
        if self._end and not self.start.has_moved():
            self._end.restore()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            self.start.note(kwargs.get("generator"))
        return func(*args, **(kwargs or {}))


class Chance:
    """Tracks which tensors depend on what the lanes drew, under `randomness="different"`.

    A branch on such a tensor cannot be followed by regrouping, because a lane draws other numbers
    in another group. Nor may a run go on if its lanes happen to agree: keeping only those runs
    would favour the likelier branch.
    """

    def __init__(self) -> None:
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()
        self._before = Checkpoint()
        self._is_random = False

    def affects_this_call(self) -> bool:
        return self._is_random or self._before.has_moved()

    def before_call(self, operands: Sequence[Tensor], kwargs: Kwargs) -> None:
        """The generators matter only to a call that has no random operand."""
        self._before.note(kwargs.get("generator"))
        was_random = self._is_random
        self._is_random = any(internals.memory_of(x) in self._random for x in operands)
        if was_random and not self._is_random:
            self._before = self._before.now()

    def after_call(self, results: Sequence[Any]) -> None:
        tensors = tensors_in(results)
        if tensors and self.affects_this_call():
            self._is_random = True  # so that the next call starts from a fresh state
            self._random.update(m for m in map(internals.memory_of, tensors) if m is not None)
