"""The error model: a value with its error, and the one inequality that decides."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MARGIN = 4  # a few measurements show less than the whole of an error

# The relative error that needs no measuring. Half precision gets half an ulp, since its kernels
# round once. The kernels of wider dtypes add up in that dtype, in an order that may differ.
_LEAST_ERRORS = {torch.float64: 2e-11, torch.float32: 4e-6}

_OUT_OF_REACH = 1000


class Estimate(NamedTuple):
    """Both are float64 vectors, with an element for each entry of a result."""

    value: Tensor
    error: Tensor  # infinite where the oracle knows nothing

    def contradicts(self, actual: Tensor) -> Tensor:
        """Where `|actual - value| > MARGIN * error`."""
        return gap(actual, self.value) > MARGIN * self.error

    def plus(self, error: Tensor) -> "Estimate":
        return Estimate(self.value, self.error + error)

    def error_needed_for(self, actual: Tensor) -> Tensor:
        """How much more error would make it agree with `actual`."""
        return (gap(actual, self.value) / MARGIN - self.error).where(self.contradicts(actual), 0)


def gap(a: Tensor, b: Tensor) -> Tensor:
    """`|a - b|`, where NaN equals NaN and is infinitely far from all else."""
    gaps = (a - b).abs()
    if not gaps.isnan().any():
        return gaps
    return gaps.nan_to_num(torch.inf, torch.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def least_error(precision: torch.dtype) -> float:
    return _LEAST_ERRORS.get(precision) or torch.finfo(precision).eps / 2


class MeasuredError:
    """The largest of a series of measurements, which are made only while they are needed.

    Each measurement can only raise the error, so stopping early never turns a pass into a fault.
    """

    def __init__(self, measurements: Iterator[Tensor], patience: int = 4) -> None:
        """After `patience` measurements it gives up on an error that is far out of reach."""
        self._pending, self._patience = measurements, patience
        self._made = 0
        self._error = torch.zeros((), dtype=torch.float64)

    def up_to(self, needed: Tensor, at_most: float = torch.inf, may_give_up: bool = True) -> Tensor:
        """`at_most` limits the number of measurements, earlier ones included."""
        while (short := self._error < needed).any():
            if may_give_up and self._is_hopeless(needed[short]):
                break
            if self._made >= at_most or (measured := next(self._pending, None)) is None:
                break
            self._made += 1
            self._error = torch.maximum(self._error, measured)
        return self._error.expand_as(needed)

    def _is_hopeless(self, needed: Tensor) -> bool:
        """A tie moves other entries each time, so it goes on while any entry moves far enough."""
        is_out_of_reach = bool(_OUT_OF_REACH * self._error.max() < needed.min())
        return self._made >= self._patience and is_out_of_reach
