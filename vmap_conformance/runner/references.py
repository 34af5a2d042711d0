"""Everything that a trial's result can be held against, each computed only when asked for."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.checks import forms
from vmap_conformance.checks.case import Form, Trial
from vmap_conformance.checks.steps import around_op
from vmap_conformance.compare import coarsest, entries, largest
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.sample import copy_with_storage, is_inexact
from vmap_conformance.ops.seeding import generator_from

STEP_SIZES = {1: 1e-6, 2: 1e-4}  # by the order of the derivative
_NUDGE_IN_EPS = 4
_NUDGE_PAIRS = 4  # nudges this small often round alike, and so leave a tie as it was


class Attempt(NamedTuple):
    value: Any = None
    error: Exception | None = None


Loops = dict[Hashable, Attempt]  # the plain references of one sample, by `Trial.loop_key`


def attempt(
    trial: Trial, layers: Sequence[Form], inputs: Sequence[Tensor] | None = None
) -> Attempt:
    try:
        return Attempt(trial.run(layers, inputs))
    except Exception as error:
        return Attempt(error=error)


def in_double(tensor: Tensor) -> Tensor:
    return (
        tensor.to(torch.promote_types(tensor.dtype, torch.float64))
        if is_inexact(tensor)
        else tensor
    )


def are_in_double(tensors: Sequence[Tensor]) -> bool:
    return all(tensor is in_double(tensor) for tensor in tensors)


class References:
    def __init__(
        self, trial: Trial, rounded_in: torch.dtype | None = None, loops: Loops | None = None
    ) -> None:
        self._trial = trial
        self._loops = {} if loops is None or trial.loop_key is None else loops
        self.rounding = torch.finfo(rounded_in or trial.precision).eps

    @cached_property
    def plain(self) -> Attempt:
        """The loop over contiguous lanes, and plain autograd."""
        key = self._trial.loop_key
        if key not in self._loops:
            self._loops[key] = attempt(self._trial, self._trial.reference_forms())
        return self._loops[key]

    @cached_property
    def strided(self) -> Attempt:
        """The same, with each lane left where it lies in the batch."""
        layers = [
            partial(form, copy=False) if form.func is forms.loop else form
            for form in self._trial.reference_forms()
        ]
        return attempt(self._trial, layers, [copy_with_storage(x) for x in self._trial.inputs])

    @cached_property
    def on_zeros(self) -> Attempt:
        zeros = [torch.zeros_like(tensor) for tensor in self._trial.inputs]
        return attempt(self._trial, self._trial.reference_forms(), zeros)

    @cached_property
    def nudged(self) -> list[Tensor]:
        """The plain reference, as entries, for inputs that differ by a few roundings.

        Where these scatter, the point is ill-conditioned, a tie, or a kink.
        """
        layers = self._trial.reference_forms()
        reach = partial(self._rounding_error, size=_NUDGE_IN_EPS * self.rounding)
        nearby = self._nearby(self._trial.inputs, reach, _NUDGE_PAIRS)
        results = [attempt(self._trial, layers, inputs) for inputs in nearby]
        wanted = entries(self.plain.value)
        found = [entries(result.value) for result in results if not result.error]
        return [values for values in found if values.shape == wanted.shape]

    @cached_property
    def own_error(self) -> float:
        """How far the plain reference is from itself in float64.

        A saturated softmax loses the same digits at every nearby point, so nudges do not show it.
        """
        if are_in_double(self._trial.inputs):
            return 0.0
        wide = attempt(self._trial, self._trial.reference_forms(), self._in_double)
        wanted = entries(self.plain.value)
        if wide.error or entries(wide.value).shape != wanted.shape:
            return 0.0
        error = largest(entries(wide.value) - wanted)
        # More than half the digits is no rounding: a random op draws other numbers in float64.
        return error if error < self.rounding**0.5 * largest(wanted) else 0.0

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
        order = self._trial.order
        step = STEP_SIZES[order]
        rounding = self._rounding_of_outputs()
        if rounding == torch.inf:
            return rounding
        nearby = self._nearby(self._in_double, partial(self._if_varied, size=8 * step), pairs=3)
        # The shorter step shows a saw that is finer than the usual one, as fmod by a tiny number.
        others = [self._differences(n, self._in_double) for n in (3, 16 ** (-1 / order))]
        others += [self._differences(1, point) for point in nearby]
        drifts = [None if other is None else (other - self.numeric).abs() for other in others]
        if any(drift is None or not drift.isfinite().all() for drift in drifts):
            return torch.inf
        drift = max(largest(drift) for drift in drifts if drift is not None)
        return drift + rounding / step**order

    def _rounding_of_outputs(self) -> float:
        """How exactly the op's outputs are known; infinite if they jump at this very point."""
        here = [in_double(tensor) for tensor in self._trial.case.sample.tensors]
        result = self._outputs_at(here)
        if result.error or self._jumps_at(here) is not False or self._hides_a_jump(here):
            return torch.inf
        scale = max(1.0, largest(entries(result.value)))
        return scale * torch.finfo(coarsest(y.dtype for y in result.value)).eps

    def _outputs_at(self, point: Sequence[Tensor]) -> Attempt:
        layers = [step.reference for step in around_op(self._trial.case) if step.reference]
        return attempt(self._trial, layers, point)

    def _jumps_at(self, point: Sequence[Tensor]) -> bool | None:
        """None if the op raises at this point or right beside it."""
        points = [point, *self._nearby(point, partial(self._if_varied, size=1e-10))]
        results = [*map(self._outputs_at, points)]
        if any(result.error for result in results):
            return None
        middle, *beside = (entries(result.value) for result in results)
        limit = 1e-5 * max(1.0, largest(middle))
        return any(x.shape != middle.shape or largest(x - middle) > limit for x in beside)

    def _hides_a_jump(self, here: list[Tensor]) -> bool:
        """Whether the op jumps in one argument once the others move, as `x * (label == 1)` at 0."""
        wrt = self._trial.case.wrt
        away = self._nearby(here, partial(self._if_varied, size=1e-2)) if len(wrt) > 1 else ()
        return any(
            self._jumps_at(forms.replaced(moved, [i], [here[i]])) for moved in away for i in wrt
        )

    @cached_property
    def _in_double(self) -> list[Tensor]:
        return [in_double(tensor) for tensor in self._trial.inputs]

    def _differences(self, steps: float, inputs: Sequence[Tensor]) -> Tensor | None:
        layers = self._trial.numeric_forms(steps * STEP_SIZES[self._trial.order])
        result = attempt(self._trial, layers, inputs)
        return None if result.error else entries(result.value)

    def _if_varied(self, position: int, tensor: Tensor, size: float) -> float:
        return size if position in self._trial.case.wrt else 0

    def _rounding_error(self, position: int, tensor: Tensor, size: float) -> Tensor:
        magnitude = tensor.abs().nan_to_num(0, 0, 0)
        if position in self._trial.case.wrt:
            return size * magnitude.where(magnitude != 0, 1)  # kinks lie at zero
        # A whole number is exact, and may be a label that the op tests for.
        return size * magnitude.where(magnitude != magnitude.round(), 0)

    def _nearby(
        self, inputs: Sequence[Tensor], reach: Callable[[int, Tensor], Any], pairs: int = 1
    ) -> Iterator[list[Tensor]]:
        """The inputs, moved both ways along random directions, each entry within its reach."""
        generator = generator_from("nearby")

        def shift(position: int, tensor: Tensor) -> Tensor | None:
            if not is_inexact(tensor):
                return None
            noise = (2 * torch.rand(tensor.shape, generator=generator) - 1).to(tensor)
            return noise * reach(position, tensor) * (1 + 0.5j if tensor.is_complex() else 1)

        for _ in range(pairs):
            shifts = [shift(*each) for each in enumerate(inputs)]
            for sign in (1, -1):
                yield [x if s is None else x + sign * s for x, s in zip(inputs, shifts)]
