"""Finite differences, with how far each entry of them can be trusted."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from vmap_conformance.checks.case import Trial
from vmap_conformance.judge.answer import Answer, ask_reference, forms_for_wide_inputs
from vmap_conformance.judge.compare import entries, tolerance_for
from vmap_conformance.judge.nearby import nearby
from vmap_conformance.ops.tensors import in_double, largest
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms.forms import Fn, along, curved, onto, replaced
from vmap_conformance.transforms.steps import Form
from vmap_conformance.transforms.widening import widened_throughout

# By the order of the derivative, for a function that computes in float64.
_STEPS = {1: 1e-6, 2: 1e-4, 3: 4e-4}
_TOLERANCES = {1: 1e-6, 2: 1e-4, 3: 1e-3}
_MARGIN = 20  # a few estimates show less than the whole of their error
_SMOOTH = 0.02  # how much of itself a derivative may change between nearby points


@lru_cache(maxsize=1)  # a sample's cases come in a row
def _way_to_double(sample: Sample) -> tuple[bool, torch.dtype]:
    """Whether the op must be widened to compute in float64, and the precision that it then has."""
    wide = tuple(map(in_double, sample.tensors))
    is_wide = all(a is b for a, b in zip(wide, sample.tensors))
    precision = sample.precision if is_wide else sample.precision_at(wide)
    with suppress(Exception):
        if precision is torch.float64 and (is_wide or sample.try_eagerly(wide)):
            return False, precision
    widened = replace(sample, fn=widened_throughout(sample.fn))
    with suppress(Exception):
        # It must still be the same function, which one that reads the bits of a float is not.
        before, after = entries(sample.eager.outputs), entries(widened.try_eagerly(wide).outputs)
        slack = torch.finfo(sample.precision).eps ** 0.5 * largest(before)
        if sample.eager.draws or torch.allclose(after, before, 0, slack, equal_nan=True):
            return True, widened.precision_at(wide)
    return False, precision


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


class FiniteDifferences:
    """Always in float64. `around_op` are further layers to put right around the op."""

    def __init__(self, trial: Trial, around_op: Sequence[Form] = ()) -> None:
        widens, precision = _way_to_double(trial.case.sample)
        self._trial, self._eps = trial, torch.finfo(precision).eps
        self._around_op = [*around_op, *[partial(widened_throughout)] * widens]
        self._order = trial.numeric_order
        self._inputs = [in_double(tensor) for tensor in trial.inputs]

    def forms(self) -> list[Form]:
        outermost = forms_for_wide_inputs(self._trial, self._inputs)
        return [*outermost, *self._trial.numeric_forms(step=self._step), *self._around_op]

    @cached_property
    def answer(self) -> Answer:
        return self._estimate(self._inputs, self._step)

    @cached_property
    def values(self) -> Tensor:
        """As entries. Valid only if `answer` has no error."""
        return entries(self.answer.value)

    def agree_with(self, other: Tensor) -> Tensor:
        """Where `other` is as near as the step size and the rounding of the outputs let it be."""
        trial = self._trial
        lenience = 50 if trial.precision.itemsize > 2 else 2
        rtol = max(_TOLERANCES[self._order], lenience * tolerance_for(trial.precision).rtol)
        op = trial.case.sample.op
        limit = max(rtol, op.rtol or 0) * self.values.abs() + (op.atol or 0)
        gap = (other - self.values).abs()
        if not (gap <= limit).all():
            limit = limit + _MARGIN * self._rounding
        return (gap <= limit) & self.values.isfinite()

    def contradict(self, other: Tensor) -> Tensor:
        """Where they are sure that `other` is not the derivative."""
        in_question = ~self.agree_with(other) & self.values.isfinite()
        gap = (other - self.values).abs()
        # Each further estimate can only add doubt, so stop once nothing is left to convict.
        for doubt in self._growing_doubt() if in_question.any() else ():
            in_question &= torch.where(gap.isfinite(), gap > _MARGIN * doubt, ~self._rough(doubt))
            if self._may_step_over_waves:
                in_question &= ~self._rough(doubt)
            if not in_question.any():
                break
        return in_question

    @cached_property
    def singular(self) -> Tensor:
        """The entries at which the function has a kink, a jump or a pole."""
        *_, doubt = self._growing_doubt()
        return self._rough(doubt)

    @cached_property
    def _may_step_over_waves(self) -> bool:
        """Across the waves of a sine, all estimates are small, whatever its derivative is.

        Huge inputs get a long step, and tiny outputs are bent along a sine as tiny.
        """
        is_bent = any(step.real.func is curved for step in self._trial.steps if step.real)
        is_bent_finely = is_bent and 0 < self._trial.case.output_scale < 10 * self._step
        return is_bent_finely or self._input_scale > 1

    def _rough(self, doubt: Tensor) -> Tensor:
        case = self._trial.case
        # Each entry of a projection is made of the same derivatives as all others.
        size = largest(self.values) if case.projected else self.values.abs()
        usual = (case.output_scale or 1.0) * max(1.0, self._input_scale) ** -self._order
        limit = _SMOOTH * (size + 1e-3 * min(1.0, usual))
        if case.sample.derivation == "far":  # its values are large, and their rounding is no kink
            limit = limit + _MARGIN**2 * self._rounding
        return ~(doubt < limit)

    def _growing_doubt(self) -> Iterator[Tensor]:
        """How far each entry may be from the derivative, as more and more estimates are made."""
        known, pending = self._doubts
        yield from list(known[-1:])
        for doubt in pending:
            known.append(doubt)
            yield doubt

    @cached_property
    def _doubts(self) -> tuple[list[Tensor], Iterator[Tensor]]:
        return [], self._measure_doubt()

    def _measure_doubt(self) -> Iterator[Tensor]:
        doubt = self._rounding
        for estimate, weight in self._other_estimates():
            drift = weight * (estimate - self.values).abs().nan_to_num(torch.inf, torch.inf)
            if self._trial.case.projected:  # whatever kink one entry shows is in all of them
                drift = drift.max().expand_as(drift)
            # A difference of exactly 0 may only mean that the function rounds the step away.
            blind = torch.where((estimate == 0) | (self.values == 0), self._coarse_rounding, 0)
            doubt = torch.maximum(doubt, torch.maximum(drift, blind))
            yield doubt
        for point in self._points_that_may_jump():
            doubt = torch.maximum(doubt, self._jumps_at(point) / self._span)
            yield doubt

    def _jumps_at(self, point: Sequence[Tensor]) -> Tensor:
        at, beside = (self._run(point, step, mean=True) for step in (0, 1e-4 * self._step))
        jumps = (beside - at).abs()
        is_jump = jumps.isfinite() & (jumps > 1e-4 * self._trial.case.output_scale)
        if is_jump.any() and self._trial.keeps_outputs_apart:
            # The op takes another branch at this very point, as qr does for a column that needs no
            # reflection. The estimates for that input then describe the other branch.
            lines = self._trial.jacobian_lines
            jumps[torch.isin(lines[1], lines[1][is_jump]) if lines else ...] = torch.inf
        # Beside outputs of zero, as of a singular det, mere curvature passes for a jump.
        is_sure = is_jump & (jumps > self._step)
        return jumps.masked_fill(is_sure, torch.inf).nan_to_num(torch.inf, torch.inf)

    def _other_estimates(self) -> Iterator[tuple[Tensor, float]]:
        """Each with how much of its distance from `values` counts as their error."""
        yield self._run(self._inputs, 3 * self._step), 1
        # The shorter step shows a saw that is finer than the usual one, as fmod by a tiny number.
        yield self._run(self._inputs, 16 ** (-1 / self._order) * self._step), 1
        # These show a kink, but over the long steps of a high order also a smooth change.
        weight = 1 if self._order < 3 else 0.25
        yield from ((self._run(x, self._step), weight) for x in self._beside(8 * self._step, 3))

    def _points_that_may_jump(self) -> Iterator[Sequence[Tensor]]:
        """Central differences never see the point itself, where a function may take another value.

        It may also jump in one argument only once the others move, as `x * (label == 1)` at 0.
        """
        yield self._inputs
        wrt = self._trial.case.wrt
        for moved in self._beside(1e-2 * self._input_scale, 1) if len(wrt) > 1 else ():
            # A model has hundreds of parameters, and none of them is a label.
            arguments = (i for i in wrt if i not in self._trial.case.sample.state)
            yield from (replaced(moved, [i], [self._inputs[i]]) for i in arguments)

    def _beside(self, distance: float, pairs: int) -> Iterator[list[Tensor]]:
        case = self._trial.case
        masks = case.focus.inputs if case.focus else None

        def reach(position: int, tensor: Tensor) -> Tensor | float:
            if position not in case.wrt:
                return 0.0
            return masks[position].to(tensor) * distance if masks else distance

        return nearby(self._inputs, reach, pairs)

    def _run(self, inputs: Sequence[Tensor], step: float, mean: bool = False) -> Tensor:
        """NaN where the op raises."""
        found = self._estimate(inputs, step, mean).entries_like(self.values)
        return torch.full_like(self.values, torch.nan) if found is None else found

    def _estimate(self, inputs: Sequence[Tensor], step: float, mean: bool = False) -> Answer:
        forms = [*self._trial.numeric_forms(step=step, mean=mean), *self._around_op]
        if self._order == self._trial.order and (self._order > 1 or not step):
            forms = _once_for_each_point(forms)
        return ask_reference(self._trial, forms, inputs)

    @cached_property
    def _rounding(self) -> Tensor:
        """The error that comes of rounding the values whose difference is taken."""
        terms = sum(output.numel() for output in self._trial.case.sample.eager.outputs)
        sizes = torch.full_like(self.values, self._trial.case.output_scale * terms**0.5)
        if self._trial.keeps_outputs_apart:
            sizes = self._run(self._inputs, 0, mean=True).abs().nan_to_num(0, 0, 0)
        return self._eps * sizes / self._span

    @cached_property
    def _coarse_rounding(self) -> float:
        """The same for `1 + erf(x)` and its like, whose tiny values are rounded as large ones."""
        inside = max(1.0, *(largest(self._inputs[i]) for i in self._trial.case.wrt))
        return self._eps * inside / self._span

    @cached_property
    def _step(self) -> float:
        is_in_double = self._eps == torch.finfo(torch.float64).eps
        step = _STEPS[self._order] if is_in_double else self._eps ** (1 / (self._order + 2)) / 4
        return step * self._input_scale

    @property
    def _span(self) -> float:
        return self._step**self._order

    @cached_property
    def _input_scale(self) -> float:
        """1, unless the inputs are so small or so large that the usual step would not suit them."""
        size = max(largest(self._inputs[i]) for i in self._trial.case.wrt)
        return size if 0 < size < 1e-3 or size > 1e6 else 1.0
