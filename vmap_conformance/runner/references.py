"""Everything that a trial's result can be held against, each computed only when asked for."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.checks import forms
from vmap_conformance.checks.case import Form, Trial
from vmap_conformance.compare import coarsest, entries, largest
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.sample import copy_with_storage, is_inexact
from vmap_conformance.ops.seeding import generator_from

STEP_SIZES = {1: 1e-6, 2: 1e-4}  # by the order of the derivative
_NUDGE_IN_EPS = 4


class Attempt(NamedTuple):
    value: Any = None
    error: Exception | None = None


def attempt(trial: Trial, layers: Sequence[Form], inputs: Sequence[Tensor] | None = None) -> Attempt:
    try:
        return Attempt(trial.run(layers, inputs))
    except Exception as error:
        return Attempt(error=error)


def in_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor


class References:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    @cached_property
    def plain(self) -> Attempt:
        """The loop over contiguous lanes, and plain autograd."""
        return attempt(self._trial, self._trial.reference_forms())

    @cached_property
    def strided(self) -> Attempt:
        """The same, with each lane left where it lies in the batch."""
        layers = [
            partial(form, copy=False) if form.func is forms.loop else form
            for form in self._trial.reference_forms()
        ]
        return attempt(self._trial, layers, [copy_with_storage(x) for x in self._trial.inputs])

    @cached_property
    def nudged(self) -> list[Tensor]:
        """The plain reference, as entries, for inputs that differ by a few roundings.

        Where these scatter, the point is ill-conditioned, a tie, or a kink.
        """
        size = _NUDGE_IN_EPS * torch.finfo(self._trial.precision).eps
        layers = self._trial.reference_forms()
        results = [attempt(self._trial, layers, moved) for moved in self._moved(size, 2)]
        wanted = entries(self.plain.value)
        found = [entries(result.value) for result in results if not result.error]
        return [values for values in found if values.shape == wanted.shape]

    @cached_property
    def numeric(self) -> Tensor | None:
        """Finite differences in float64, as entries. None where they have no say."""
        trial = self._trial
        if not trial.has_numeric_form or Trait.OWN_DERIVATIVE in trial.case.sample.op.traits:
            return None
        return self._differences(1, self._in_double)

    @cached_property
    def numeric_doubt(self) -> float:
        """How far `numeric` may be from the derivative; large if there is no derivative.

        It is how much the estimate moves with the step size and between nearby points.
        """
        assert self.numeric is not None
        step = STEP_SIZES[self._trial.order]
        others = [self._differences(3, self._in_double)]
        others += [self._differences(1, moved) for moved in self._moved(8 * step, 1, wide=True)]
        drifts = [None if other is None else (other - self.numeric).abs() for other in others]
        if any(drift is None or not drift.isfinite().all() for drift in drifts):
            return torch.inf
        return max(largest(drift) for drift in drifts if drift is not None) + self._rounding(step)

    def _rounding(self, step: float) -> float:
        sample = self._trial.case.sample
        outputs = sample.try_eagerly(tuple(map(in_double, sample.tensors))).outputs
        eps = torch.finfo(coarsest(output.dtype for output in outputs)).eps
        return eps * max(1.0, largest(entries(outputs))) / step**self._trial.order

    @cached_property
    def _in_double(self) -> list[Tensor]:
        return [in_double(tensor) for tensor in self._trial.inputs]

    def _differences(self, steps: int, inputs: Sequence[Tensor]) -> Tensor | None:
        layers = self._trial.numeric_forms(steps * STEP_SIZES[self._trial.order])
        result = attempt(self._trial, layers, inputs)
        return None if result.error else entries(result.value)

    def _moved(self, size: float, pairs: int, wide: bool = False) -> list[list[Tensor]]:
        """The inputs, moved both ways along each of a few random directions."""
        generator = generator_from("nudge")
        inputs = self._in_double if wide else self._trial.inputs
        moved = []
        for _ in range(pairs):
            noise = [2 * torch.rand(x.shape, generator=generator) - 1 for x in inputs]
            for distance in (size, -size):
                moved.append([_shift(x, distance * n, wide) for x, n in zip(inputs, noise)])
        return moved


def _shift(tensor: Tensor, amount: Tensor, absolute: bool) -> Tensor:
    if not is_inexact(tensor) or tensor.itemsize == 1:
        return tensor
    # Relative, as rounding is; but a zero must move too, since kinks lie there.
    scale = 1 if absolute else tensor.abs().nan_to_num(0, 0, 0).where(tensor != 0, 1)
    shift = amount.to(tensor.device, tensor.dtype) * scale
    return tensor + (shift * (1 + 0.5j) if tensor.is_complex() else shift)
