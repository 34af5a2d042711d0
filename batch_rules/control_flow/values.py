"""Reads what each lane of a batched tensor holds."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from batch_rules.control_flow import internals
from batch_rules.internals import can_read_values, lacks_memory, peel


class Lanes:
    """A tensor's values as nested lists, with a level of nesting for each vmap that batches it."""

    def __init__(self, tensor: Tensor, convert: Callable[[Any], Any] | None = None) -> None:
        """`convert` turns each lane's number into the one that is wanted, as `bool` does."""
        with internals.unobserved():
            if not can_read_values() or lacks_memory(tensor):
                tensor = tensor.clone()  # which applies the writes that functionalize has put off
            self.levels = internals.batch_levels(tensor)
            values, dims = peel(tensor)
            with internals.untransformed():
                for count, dim in enumerate(dims):
                    values = values.movedim(count + dim, count) if dim else values
                self.is_empty = 0 in values.shape[: len(dims)]
                self._values = values.tolist()
        if convert:
            self._values = _converted(self._values, convert, len(dims))

    def first_disagreement(self) -> tuple[int, list[Hashable]] | None:
        """The outermost level whose lanes differ, and a key for each of its lanes.

        By their `repr`, NaN agrees with itself and 0.0 differs from -0.0.
        """
        values = self._values
        for level in self.levels:
            keys: list[Hashable] = list(map(repr, values))
            if len(set(keys)) > 1:
                return level, keys
            values = values[0]
        return None

    def first(self) -> Any:
        values = self._values
        for _ in self.levels:
            values = values[0]
        return values


def _converted(values: Any, convert: Callable[[Any], Any], depth: int) -> Any:
    return [_converted(x, convert, depth - 1) for x in values] if depth else convert(values)
