"""Calling a function of the program again and again, each time alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.judge.compare import tolerance_for
from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.samples.precision import coarsest

# A whole program's rounding adds up, and its conditioning is unknown.
_LENIENCE = 50


@dataclass(frozen=True)
class Repeater:
    """Each call draws the same numbers, and may write to its arguments."""

    function: Callable[[Sequence[Tensor]], Any]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        with preserved_rng():
            return self.function([tensor.clone() for tensor in tensors])


def rough_tolerance(values: Iterable[Any], at_best: torch.dtype = torch.float64) -> float:
    """Relative to the largest entry of a result that is computed from these values."""
    precision = coarsest([at_best, *(x.dtype for x in values if isinstance(x, Tensor))])
    return min(0.1, _LENIENCE * tolerance_for(precision).rtol)
