"""Finite differences, with the error of each entry.

The error is how far the estimate changes with the step, with the side of the point that it is taken
on, and with the rounding of the function. So at a kink or a jump it is large by itself.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from vmap_conformance.checks.case import Trial
from vmap_conformance.judge.answer import Answer, ask_reference, forms_for_wide_inputs
from vmap_conformance.judge.compare import entries, largest_by_leaf, sizes
from vmap_conformance.judge.estimate import MARGIN, Estimate, MeasuredError, gap
from vmap_conformance.judge.float64 import float64_twin
from vmap_conformance.judge.noise import Noise
from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.ops.tensors import in_double, largest
from vmap_conformance.transforms.forms import Fn, along, onto
from vmap_conformance.transforms.steps import Form

_OTHER_STEPS = 32, 1024  # the usual step is divided and multiplied by these
_LONGEST_STEP = 0.1  # of the inputs' scale
_SIDES = 3  # pairs of points beside the input
_CONVERGED = 0.05  # an estimate with a larger relative error says nothing
_KINKED = 1000  # the two sides of a kink differ this much more than two steps do


class FiniteDifferences:
    """In float64 where the function allows it. `around_op` are further layers for the op."""

    def __init__(self, trial: Trial, around_op: Sequence[Form] = ()) -> None:
        twin = float64_twin(trial.case.sample, trial.case.lanes_used)
        self.trial = trial
        self.in_float64 = bool(twin and twin.is_same_function)
        self.precision = twin.precision if twin and self.in_float64 else trial.precision
        self.around_op = [*around_op, *(twin.around_op if twin and self.in_float64 else ())]
        self.inputs = [*map(in_double, trial.inputs)] if self.in_float64 else list(trial.inputs)
        self.input_size = max(largest(self.inputs[i]) for i in trial.case.wrt)
        # The step at which rounding and truncation are about equal, and what they then come to.
        balanced = torch.finfo(self.precision).eps ** (1 / (trial.numeric_order + 2))
        self.usual_error = min(16 * balanced**2, 2e-4)
        self._unit = 1.0 if 1e-3 <= self.input_size <= 1e6 else self.input_size or 1.0
        slope = (trial.case.output_scale or 1.0) * max(1.0, self._unit) ** -trial.numeric_order
        self._ordinary = min(1.0, slope)  # a guess at the size of the derivative
        self.about_zero = min(100 * self.usual_error, 1e-3) * self._ordinary
        self.usual = _AtStep(self, balanced / 2 * self._unit)
        self._by_step = {self.usual.step: self.usual}

    @cached_property
    def first(self) -> Estimate:
        """From one run, with the error that a smooth and well-scaled function would have."""
        error = self.usual_error * self.pooled(sizes(self.usual.answer.value))
        if self.trial.case.projected:  # the rounding of the outputs is then the same in each entry
            terms = sum(map(torch.numel, self.trial.case.sample.eager.outputs))
            error += min(
                self.rounding_of(self.trial.case.output_scale * terms**0.5, self.usual.step),
                self.about_zero,
            )
        return Estimate(self.usual.value, error)

    def estimate(self, claim: Tensor, slack: Tensor) -> Estimate:
        """Refined only as far as it takes to judge `claim`, which has an error of `slack`."""
        value = self.usual.value
        if value.isfinite().all() and not self.first.plus(slack).contradicts(claim).any():
            return self.first
        return self.refined(claim, slack)

    def refined(self, claim: Tensor, slack: Tensor) -> Estimate:
        """With its error measured, and at other steps where the usual one is too blunt."""
        best = self.usual.estimate(Estimate(self.usual.value, slack).error_needed_for(claim))
        is_kink = best.error > _KINKED * self.usual.rough.error

        def is_blunt(estimate: Estimate) -> Tensor:
            sharp = 16 * self.usual_error * self._largest_beside(estimate.value)
            return ~is_kink & (estimate.error > torch.maximum(sharp, slack))

        for factor in _OTHER_STEPS:
            is_wrong = best.plus(slack).contradicts(claim)
            before, wanted = best, is_wrong | is_blunt(best)
            best = self._merged(best, 1 / factor, wanted, claim, slack)
            if not is_wrong.any() and torch.equal(before.error, best.error):
                break
        # A longer step helps against rounding, but not against a jump, whose error is far larger.
        most_rounding = self.rounding_of(
            1e4 * max(1.0, self.trial.case.output_scale), self.usual.step
        )
        for factor in _OTHER_STEPS:
            wanted = is_blunt(best) & (best.error < most_rounding)
            before, best = best, self._merged(best, factor, wanted, claim, slack)
            if torch.equal(before.error, best.error):
                break
        return Estimate(best.value, best.error.where(self._has_converged(best), torch.inf))

    def step_behind(self, estimate: Estimate, entry: int) -> "_AtStep":
        """The run that gave one entry of an estimate."""
        return next(s for s in self._by_step.values() if s.value[entry] == estimate.value[entry])

    def pooled(self, vector: Tensor) -> Tensor:
        """Whatever one entry of a projection shows is in all of them."""
        is_pooled = self.trial.case.projected
        return largest_by_leaf(vector, self.usual.answer.value) if is_pooled else vector

    def _merged(
        self, best: Estimate, factor: float, wanted: Tensor, claim: Tensor, slack: Tensor
    ) -> Estimate:
        """`best`, with the `wanted` entries taken at another step where that is better.

        Where two steps contradict each other, the longer one has stepped over something.
        """
        step = factor * self.usual.step
        if not wanted.any() or step > _LONGEST_STEP * self._unit:
            return best
        run = self._by_step.setdefault(step, _AtStep(self, step))

        def is_better(other: Estimate) -> Tensor:
            conflicts = other.plus(best.error).contradicts(best.value)
            return wanted & torch.where(conflicts, factor < 1, other.error < best.error)

        needed = torch.maximum(
            Estimate(run.value, slack).error_needed_for(claim),
            Estimate(run.value, best.error).error_needed_for(best.value),
        )
        # One entry in which a shorter step bears out the claim against a longer one discredits
        # that step in all, however rough the shorter one is.
        bears_it_out = is_better(run.rough) & ~run.rough.plus(slack).contradicts(claim)
        is_discredited = (bears_it_out & best.plus(run.rough.error).contradicts(run.value)).any()
        other = run.estimate(needed.where(is_better(run.rough) | (wanted & is_discredited), 0))
        is_taken = is_better(other) | (wanted & is_discredited)
        return Estimate(*(torch.where(is_taken, *pair) for pair in zip(other, best)))

    def rounding_of(self, size: float, step: float) -> float:
        """What one rounding of a number of this size does to differences with this step."""
        return torch.finfo(self.precision).eps * size / step**self.trial.numeric_order

    def _has_converged(self, estimate: Estimate) -> Tensor:
        """Across the waves of a sine all estimates are small, whatever its derivative is."""
        size = self.pooled(estimate.value.abs()) + 1e-3 * self._ordinary
        return estimate.error <= (_CONVERGED * size).clamp(min=self.about_zero)

    def _largest_beside(self, value: Tensor) -> Tensor:
        return largest_by_leaf(value.abs().nan_to_num(0, 0, 0), self.usual.answer.value)


class _AtStep:
    """Central differences with one length of step."""

    def __init__(self, owner: FiniteDifferences, step: float) -> None:
        self._owner, self.step = owner, step

    def forms(self) -> list[Form]:
        """As a script would spell them, to be called on the owner's inputs."""
        owner = self._owner
        outermost = forms_for_wide_inputs(owner.trial, owner.inputs)
        return [*outermost, *owner.trial.numeric_forms(self.step), *owner.around_op]

    @cached_property
    def answer(self) -> Answer:
        return self._ask(self._owner.inputs, self.step)

    @cached_property
    def value(self) -> Tensor:
        is_usual = self is self._owner.usual
        return entries(self.answer.value) if is_usual else self._entries(self.answer)

    @cached_property
    def rough(self) -> Estimate:
        """With only the part of its error that one more run shows."""
        owner = self._owner
        longer = self._entries(self._ask(owner.inputs, 1.7 * self.step))
        error = gap(self.value, longer).where(self.value.isfinite(), torch.inf)
        # A kernel that computes `1 + erf(x)` rounds a tiny value as it does a large one.
        lost = owner.rounding_of(max(1.0, owner.input_size), self.step)
        unseen = ((self.value == 0) | (longer == 0)).double() * lost
        error = torch.maximum(error, unseen)
        if self.step < owner.usual.step:  # two short steps may round alike, and so seem exact
            error += torch.finfo(owner.precision).eps * owner.trial.case.output_scale / self.step
        return Estimate(self.value, owner.pooled(error))

    def estimate(self, needed: Tensor) -> Estimate:
        error = self.rough.error
        for measured in self._measured_errors:
            error = torch.maximum(error, measured.up_to(needed.where(needed > error, 0)))
        return Estimate(self.value, error)

    @cached_property
    def _measured_errors(self) -> tuple[MeasuredError, ...]:
        """The cheaper first."""
        return (
            MeasuredError(map(self._owner.pooled, self._gaps_between_sides()), patience=2),
            MeasuredError(map(self._owner.pooled, self._gaps_under_noise()), patience=1),
        )

    def _gaps_between_sides(self) -> Iterator[Tensor]:
        generator = generator_from("sides")
        for _ in range(_SIDES):
            moves = self._moves_past_the_steps(generator)
            yield from (gap(self.value, self._from_one_side(moves, sign)) for sign in (1, -1))

    def _gaps_under_noise(self) -> Iterator[Tensor]:
        for seed in range(2 * _SIDES):
            noisy = partial(Noise(seed, self._owner.precision).around)
            answer = self._ask(self._owner.inputs, self.step, noisy)
            if not answer.error:
                yield gap(self.value, self._entries(answer)) / MARGIN

    def _from_one_side(self, moves: dict[int, Tensor], sign: int) -> Tensor:
        """Estimates at two points on one side, carried on in a straight line to the input."""

        def at(distance: int) -> Tensor:
            inputs = enumerate(self._owner.inputs)
            moved = [x + distance * moves[i] if i in moves else x for i, x in inputs]
            return self._entries(self._ask(moved, self.step))

        return 2 * at(sign) - at(2 * sign)

    def _moves_past_the_steps(self, generator: torch.Generator) -> dict[int, Tensor]:
        case = self._owner.trial.case
        masks = case.focus.inputs if case.focus else None
        reach = 4 * self._owner.trial.numeric_order * self.step

        def move(i: int) -> Tensor:
            x = self._owner.inputs[i]
            shares = torch.rand(x.shape, generator=generator) - 0.5
            shares = (shares + shares.sign() / 2).to(x) * (1 + 0.5j if x.is_complex() else 1)
            return reach * (shares * masks[i].to(x) if masks else shares)

        return {i: move(i) for i in case.wrt}

    def _ask(self, inputs: Sequence[Tensor], step: float, *innermost: Form) -> Answer:
        trial = self._owner.trial
        forms = trial.numeric_forms(step)
        if trial.numeric_order == trial.order > 1:
            forms = _once_for_each_point(forms)
        return ask_reference(trial, forms, inputs, [*self._owner.around_op, *innermost])

    def _entries(self, answer: Answer) -> Tensor:
        """NaN where the op raises."""
        like = self._owner.usual.value
        found = answer.entries_like(like)
        return torch.full_like(like, torch.nan) if found is None else found


def _once_for_each_point(forms: list[Form]) -> list[Form]:
    """Nested differences of a projection meet most of their points several times."""
    functions = [form.func for form in forms]
    if onto not in functions or along not in functions:
        return forms
    at = functions.index(onto)
    return [*forms[:at], partial(_remembering), *forms[at:]]


def _remembering(fn: Fn) -> Fn:
    """The last argument says where the point is; the others are told apart by identity."""
    known: dict[tuple[object, ...], tuple[object, object]] = {}

    def run(*args: Tensor) -> object:
        key = (*map(id, args[:-1]), *args[-1].tolist())
        if key not in known:
            known[key] = fn(*args), args  # while the arguments are held, their ids stay theirs
        return known[key][0]

    return run
