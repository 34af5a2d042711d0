"""Tells, entry by entry, where autograd owes no derivative although the function may have one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.call_watch import watching_calls
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.checks.case import Case, Promise
from vmap_conformance.judge.answer import ask_transform
from vmap_conformance.judge.compare import entries
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.float64 import float64_twin
from vmap_conformance.ops.tensors import in_double, largest
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms import forms

_ZOOM = 16


def is_at_a_kink_inside(dispute: Dispute) -> Tensor | bool:
    """`relu(x) - relu(-x)` has a slope of 1, but at 0 the chain rule gives 0."""
    estimate = dispute.estimate
    assert dispute.rounding
    needed = estimate.error_needed_for(dispute.got).where(dispute.got.isfinite(), 0)
    if not needed.any() or not has_a_kink(dispute.case):
        return False
    widened = estimate.plus(dispute.rounding.across_kinks(needed))
    return dispute.got.isfinite() & ~widened.contradicts(dispute.got)


def has_a_kink(case: Case) -> bool:
    """Whether the result of any torch call in the function bends or jumps at its input."""
    return _has_a_kink(case.sample, case.wrt, case.lanes_used)


@lru_cache(maxsize=2)  # a sample's cases come in a row
def _has_a_kink(sample: Sample, wrt: tuple[int, ...], lanes: int) -> bool:
    twin = float64_twin(sample, lanes)
    fn = forms.seeded(sample, sample.op.device, sample.op.generators)
    for form in twin.around_op if twin else ():
        fn = form(fn)
    eps = torch.finfo(twin.precision if twin else sample.precision).eps

    step = eps**0.25

    def moved(lane: list[Tensor], which: Sequence[int], by: float, turn: int = 0) -> list[Tensor]:
        """The three turns give directions that add up to zero. Operands that meet move apart."""

        def move(i: int, x: Tensor) -> Tensor:
            start = 1 + i + turn * 2 * torch.pi / 3
            angles = start + torch.arange(x.numel(), dtype=torch.float64)
            return by * min(largest(x) or 1.0, 1.0) * angles.sin().view(x.shape).to(x)

        return [x + move(i, x) if i in which else x for i, x in enumerate(lane)]

    def changes(lane: list[Tensor], which: Sequence[int], by: float) -> list[Tensor]:
        """The size of each result, its slope and its bend. On one line, a median has no bend."""
        at = _intermediates(fn, lane)
        a, b, c = (_intermediates(fn, moved(lane, which, by, turn)) - at for turn in range(3))
        return [at.abs(), a.abs() + b.abs() + c.abs(), (a + b + c).abs()]

    def is_rough(lane: list[Tensor], which: Sequence[int]) -> bool:
        """As the step shrinks, so does a slope, and a smooth bend shrinks with its square."""
        far, near = changes(lane, which, step), changes(lane, which, step / _ZOOM)
        noise = 1000 * eps * (1 + near[0])
        return any((near[n] > noise + 4 * far[n] / _ZOOM**n).any() for n in (1, 2))

    # `x * (label == 1)` at 0 jumps in the label only once `x` has moved.
    arguments = [i for i in wrt if i not in sample.state] if len(wrt) > 1 else []
    for tensors in sample.lanes[:lanes]:
        lane = [*map(in_double, tensors)] if twin else list(tensors)
        beside = [(moved(lane, [j for j in wrt if j != i], 100 * step), [i]) for i in arguments]
        try:
            with sample.as_a_reference():
                if any(is_rough(*line) for line in [(lane, wrt), *beside]):
                    return True
        except Exception:  # beside its input the function raises, or takes another branch
            return True
    return False


def _intermediates(fn: forms.Fn, inputs: list[Tensor]) -> Tensor:
    results: list[Tensor] = []

    def on_call(function: Any, args: Any, kwargs: Any, carry_on: Callable[[], Any]) -> Any:
        output = carry_on()
        if "empty" not in getattr(function, "__name__", ""):
            results.append(entries([y for y in tensors_in(output) if y.layout is torch.strided]))
        return output

    with watching_calls(on_call):
        fn(*inputs)
    return torch.cat(results)


def is_under_no_grad(dispute: Dispute) -> Tensor | bool:
    """Where modes are mixed, `no_grad` stops one derivative and not the next."""
    if len(set(dispute.trial.modes)) < 2 or not dispute.references.stops_gradients:
        return False
    reverse, forward = map(dispute.references.differences, (True, False))
    if reverse is None or forward is None:
        return False
    return reverse.usual.rough.contradicts(forward.usual.value)


def is_spread_nan(dispute: Dispute) -> Tensor | bool:
    trial, references = dispute.trial, dispute.references
    has_finite_outputs = dispute.sample.has_finite_outputs
    if not trial.order or (has_finite_outputs and trial.promise is not Promise.DERIVATIVE):
        return False
    got_none = ~dispute.got.isfinite()
    wants_none = ~dispute.estimate.value.isfinite() & (dispute.about is About.REFERENCE)
    if not (dispute.open & got_none).any():
        return wants_none
    plain = references.plain
    if dispute.case.focus and (plain.error or not entries(plain.value).isfinite().all()):
        return wants_none | got_none  # it may come from an entry outside the focus
    differences = references.differences("reverse" in trial.modes)
    if not has_finite_outputs:
        return wants_none | (got_none & ~_stays_on_finite_outputs(dispute, differences))
    if differences is None and references.wants_differences:
        return wants_none | got_none  # the op raises beside its input, at the edge of its domain
    sources = _singular(differences) if differences else wants_none
    return wants_none | (got_none & _shares_a_line_with(sources, dispute))


def _singular(differences: FiniteDifferences) -> Tensor:
    """The entries at which the function has a kink, a jump or a pole."""
    nothing = torch.zeros_like(differences.usual.value)
    return differences.estimate(nothing + torch.nan, nothing).error.isinf()


def _stays_on_finite_outputs(dispute: Dispute, differences: FiniteDifferences | None) -> Tensor:
    """The NaNs that remain once each input entry behind a non-finite output is replaced.

    Only for an op whose output has the shape of an input is it clear which entries those are.
    """
    case = dispute.case
    unknown = torch.zeros_like(dispute.open)
    output, *others = case.sample.eager.outputs
    is_sound = output.isfinite()
    if case.projected or others or differences is None or not is_sound.any():
        return unknown
    mended = tuple(
        x.where(is_sound, x[is_sound][0]) if x.shape == output.shape else x
        for x in case.sample.tensors
    )
    inputs = [*mended, *dispute.trial.inputs[len(mended) :]]
    values = ask_transform(dispute.trial, inputs).entries_like(dispute.got)
    if values is None or not case.sample.try_eagerly(mended).outputs[0].isfinite().all():
        return unknown
    there = FiniteDifferences(replace(dispute.trial, inputs=inputs))
    if there.usual.answer.error or _singular(there).any():
        return unknown
    return ~values.isfinite() & differences.usual.value.isfinite()


def _shares_a_line_with(sources: Tensor, dispute: Dispute) -> Tensor:
    """`0 * inf` carries a NaN along its row and column of a Jacobian, and no further."""
    if dispute.case.projected:
        return sources.any().expand_as(sources)
    if (lines := dispute.trial.jacobian_lines) is None:
        return sources  # a gradient or a tangent, whose entries stand alone
    row, column = lines
    return torch.isin(row, row[sources]) | torch.isin(column, column[sources])
