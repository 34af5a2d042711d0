"""Reads what each lane of a batched tensor holds."""

from collections.abc import Hashable

import torch
from torch import Tensor

from batch_rules.control_flow import internals
from batch_rules.internals import peel


class Lanes:
    """The values of a tensor under every vmap that batches it."""

    def __init__(self, tensor: Tensor) -> None:
        with internals.unobserved():
            tensor = tensor.detach().clone()  # which applies a pending write, conjugation or sign
        self.levels = internals.batch_levels(tensor)
        values, dims = peel(tensor)
        with internals.on_plain_tensors():
            for count, dim in enumerate(dims):
                values = values.movedim(count + dim, count)
            self._values = values.cpu().clone(memory_format=torch.contiguous_format)
            self.is_empty = 0 in values.shape[: len(dims)]

    def first_disagreement(self) -> tuple[int, list[Hashable]] | None:
        """The outermost level whose lanes differ, and a key for each of its lanes.

        Bits are compared, so that NaN agrees with itself and 0.0 differs from -0.0.
        """
        with internals.on_plain_tensors():
            values = self._values
            for level in self.levels if values.numel() else ():
                rows = values.flatten().view(torch.uint8).view(len(values), -1)
                if not rows.equal(rows[:1].expand_as(rows)):
                    return level, list(map(bytes, rows.tolist()))
                values = values[0]
        return None

    def first(self) -> object:
        """The first lane as a Python number, or as nested lists of them."""
        with internals.on_plain_tensors():
            return self._values[(0,) * len(self.levels)].tolist()
