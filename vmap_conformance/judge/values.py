"""Holds the values that a transform returned against each oracle, entry by entry."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import tree_leaves
from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.judge.answer import Answer, ask_transform
from vmap_conformance.judge.compare import (
    are_equal,
    are_within,
    by_leaf,
    count_entries,
    difference_in_form,
    entries,
    entries_beside,
    largest_by_leaf,
)
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.estimate import MARGIN, Estimate, gap, least_error
from vmap_conformance.judge.evidence import wrong_by_differences, wrong_by_reference
from vmap_conformance.judge.excuses import excuse
from vmap_conformance.judge.no_derivative import has_a_kink
from vmap_conformance.judge.references import References
from vmap_conformance.judge.rounding import Rounding
from vmap_conformance.judge.ruling import Ruling, has_constant_lanes, no_verdict
from vmap_conformance.ops.tensors import largest
from vmap_conformance.results.result import Status

_SMOOTH = 1e-3  # finite differences with a larger relative error deserve a closer look


def judge_values(trial: Trial, got: Answer, references: References) -> Ruling:
    """`got` has the form of the plain reference, if that did not raise."""
    return _Judgement(trial, got, references).ruling()


@dataclass
class _Judgement:
    trial: Trial
    got: Answer
    references: References
    compared: bool = False  # some oracle decided something
    notes: frozenset[str] = frozenset()  # the codes of excuses and of missing oracles

    def ruling(self) -> Ruling:
        if dispute := self._against_reference():
            if self._is_settled_by_a_projection():
                return Ruling(Status.PASS, compared=True, excused=frozenset(["reference-is-wrong"]))
            concur = self._confirmed_by_differences(dispute.estimate)[dispute.open].any()
            ruling = wrong_by_reference(dispute, differences_concur=bool(concur))
        elif (dispute := self._against_differences()) and self._differences:
            ruling = wrong_by_differences(dispute, self._differences)
        elif self.compared:
            ruling = Ruling(Status.PASS, compared=True, trivial=self._is_trivial())
        else:
            ruling = no_verdict(*self.notes)
        return replace(ruling, excused=self.notes) if self.notes else ruling

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self.trial, self.got.value, self.references.plain)

    @cached_property
    def _differences(self) -> FiniteDifferences | None:
        return self._differences_at_any_scale if self.references.wants_differences else None

    @cached_property
    def _differences_at_any_scale(self) -> FiniteDifferences | None:
        found = self.references.differences_at_any_scale("reverse" in self.trial.modes)
        counts = found and count_entries(found.usual.answer.value)
        return found if counts == count_entries(self.got.value) else None

    def _against_reference(self) -> Dispute | None:
        if self.references.plain.error:
            self.notes |= {"reference-raises"}
            return None
        want = self.references.plain.value
        if are_equal(self.got.value, want) or self._is_within(want, least_error(torch.float64)):
            self.compared = True
            return None
        actual = entries_beside(self.got.value, want)
        estimate = Estimate(entries(want), self._rounding.least(want))
        if actual.isnan().all() and estimate.value.isnan().all():
            self.notes |= {"all-nan"}
            return None
        differs = estimate.contradicts(actual)
        if not differs.any():
            self.compared = True
            return None
        estimate = self._with_rounding(estimate, actual)
        if (needed := self._in_doubt(estimate, actual)).any():
            estimate = estimate.plus(self._choice_of_subgradient(needed).where(needed > 0, 0))
        undecided = self._undecided("ill-conditioned", estimate, want, 0.5, differs)
        if estimate.contradicts(actual).any():
            own_error = self._error_of_reference(estimate, actual)
            overruled = estimate.contradicts(actual) & (own_error > 0)
            self.notes |= {"reference-is-wrong"} if overruled.any() else set()
            estimate, undecided = estimate.plus(own_error), undecided | overruled
        return self._settled(About.REFERENCE, want, estimate, actual, undecided)

    def _confirmed_by_differences(self, reference: Estimate) -> Tensor:
        if not self._differences:
            return torch.zeros_like(reference.value, dtype=torch.bool)
        first = self._differences.first
        return ~first.plus(reference.error).contradicts(reference.value) & first.value.isfinite()

    def _choice_of_subgradient(self, needed: Tensor) -> Tensor:
        """At a kink, a first derivative must be the one that plain autograd picks in either mode.

        For a higher one, and under vmap, any will do.
        """
        trial, nothing = self.trial, torch.zeros_like(needed)
        is_strict = trial.order == 1 and not trial.case.layouts
        if not trial.order or (is_strict and not trial.uses_forward_mode):
            return nothing
        if not has_a_kink(trial.case):
            return nothing
        if not is_strict:
            return self._rounding.across_kinks(needed)
        forward, actual = self.references.by_forward_mode, entries(self.got.value)
        if (values := forward.entries_like(actual)) is None:
            return nothing
        estimate = Estimate(values, self._rounding.least(forward.value))
        estimate = self._with_rounding(estimate, actual)
        follows = ~estimate.contradicts(actual)
        return self._rounding.across_kinks(needed.where(follows, 0)).where(follows, 0)

    def _error_of_reference(self, reference: Estimate, actual: Tensor) -> Tensor:
        """Its distance from a better oracle that contradicts it, or is far nearer to `actual`."""
        error, better = torch.zeros_like(actual), []
        others = [self._rounding.reference_in_float64]
        if self.trial.order and not self.references.runs_users_backward:
            if self.trial.order > 1 or self.trial.projection:  # else a subgradient is in question
                others += [each.entries_like(actual) for each in self.references.beside_zeros]
            if differences := self._differences_at_any_scale:
                better.append(self._arbiter(differences, reference, actual))
            elif self.trial.projection and self.trial.modes == ("forward",):
                error = self._error_of_forward_mode(reference, actual)
        better += [Estimate(each, error + torch.inf) for each in others if each is not None]
        for other in better:
            distance = gap(reference.value, other.value)
            is_nearer = self._is_far_nearer(other.value, reference.value, actual)
            is_wrong = is_nearer | other.plus(reference.error).contradicts(reference.value)
            error = torch.maximum(error, distance.where(is_wrong, 0))
        return self._rounding.pooled(error)

    def _arbiter(
        self, differences: FiniteDifferences, reference: Estimate, actual: Tensor
    ) -> Estimate:
        """An estimate that is too rough to contradict either side must not count for one."""
        rough = differences.estimate(reference.value, reference.error)
        wide = rough.plus(reference.error)
        fits_both = ~wide.contradicts(reference.value) & ~wide.contradicts(actual)
        if rough is differences.first and (fits_both & reference.contradicts(actual)).any():
            return differences.refined(reference.value, reference.error)
        return rough

    def _error_of_forward_mode(self, reference: Estimate, actual: Tensor) -> Tensor:
        """Where one entry shows its formula to be wrong, reverse mode is trusted in all."""
        other = self.references.by_reverse_mode.entries_like(actual)
        if other is not None:
            is_wrong = self._is_far_nearer(other, reference.value, actual)
            if (is_wrong & reference.contradicts(actual)).any():
                return gap(reference.value, other).where(is_wrong | other.isfinite(), 0)
        return torch.zeros_like(actual)

    def _is_far_nearer(self, other: Tensor, reference: Tensor, actual: Tensor) -> Tensor:
        distance = gap(reference, other)
        size = largest_by_leaf(other.abs().nan_to_num(0, 0, 0), self.got.value)
        return MARGIN**2 * gap(actual, other) <= distance.where(distance.isfinite(), size)

    def _is_settled_by_a_projection(self) -> bool:
        """A batch of derivatives is too large for finite differences, but a projection is not.

        It settles the dispute if the two sides still differ there, and the transform is right.
        """
        if self.trial.projection is None or self.references.runs_users_backward:
            return False
        trial = self.trial.projection()
        got, references = ask_transform(trial), References(trial)
        loop = references.by_forward_mode if trial.modes == ("forward",) else references.plain
        if got.error or loop.error or difference_in_form(got.value, loop.value):
            return False
        judgement = _Judgement(trial, got, references)
        estimate = Estimate(entries(loop.value), judgement._rounding.least(loop.value))
        differs = estimate.contradicts(entries(got.value)).any()
        return bool(differs) and judgement.ruling().status is Status.PASS

    def _against_differences(self) -> Dispute | None:
        if self.trial.promise is not Promise.DERIVATIVE:
            return None
        if not self._differences:
            is_off = not self.references.wants_differences
            self.notes |= {"differences-off" if is_off else "no-finite-differences"}
            return None
        want = self._differences.usual.answer.value
        is_confirmed = self.compared and not self.notes
        if is_confirmed and self._is_within(want, self._differences.usual_error):
            return None  # both oracles agree with it, so their errors do not matter
        actual = entries(self.got.value)
        least = slack = self._rounding.least(want)
        differs = self._differences.first.plus(least).contradicts(actual).any()
        if is_confirmed and not differs:
            return None
        if differs and self.compared and self._jumps_at_once(self._differences.first.plus(least)):
            self.notes |= {"kink-inside"}
            return None
        if differs and self._differences.in_float64:  # else float64 is another function
            slack = least + self._rounding.distance_from_float64  # one run may explain it all
        own = self._differences.estimate(actual, slack)
        estimate = self._with_rounding(own.plus(least), actual)
        about_zero = self._differences.about_zero
        is_rough = own.error > torch.maximum(slack, self._differences.first.error + about_zero)
        undecided = self._undecided("not-smooth", own, want, _SMOOTH, is_rough)
        is_noisy = ~undecided & (estimate.error - own.error > about_zero)
        undecided |= self._undecided("ill-conditioned", estimate, want, 0.5, is_noisy)
        return self._settled(About.DIFFERENCES, want, estimate, actual, undecided)

    def _is_within(self, want: Any, error: float) -> bool:
        case = self.trial.case
        is_usual = case.sample.op.rtol is None  # a user's own may be tighter
        return is_usual and are_within(self.got.value, want, MARGIN * error, case.projected)

    def _jumps_at_once(self, estimate: Estimate) -> bool:
        """Whether one rerun shows that a kink excuses it, so that no better estimate is needed."""
        actual = entries(self.got.value)
        needed = estimate.error_needed_for(actual)
        jumps = self._rounding.across_kinks(needed, reruns=1).isinf() & actual.isfinite()
        return bool(jumps[needed > 0].all()) and has_a_kink(self.trial.case)

    def _with_rounding(self, estimate: Estimate, actual: Tensor) -> Estimate:
        needed = self._in_doubt(estimate, actual)
        if not needed.any():
            return estimate
        return estimate.plus(self._rounding.measured(needed).where(needed > 0, 0))

    def _in_doubt(self, estimate: Estimate, actual: Tensor) -> Tensor:
        """The further error that each entry needs, or 0 if no rounding or kink could supply it."""
        needed = estimate.error_needed_for(actual)
        if not (needed.any() and self._differences):
            return needed
        needed = needed.where(estimate.value.isfinite(), 0)  # finite differences will judge those
        is_gross = self._rounding.loses_half_the_digits(needed)
        if not is_gross.any() or has_a_kink(self.trial.case):
            return needed
        slack = self._rounding.least(self._differences.usual.answer.value)
        slack = slack + self._rounding.distance_from_float64
        is_wrong = self._differences.estimate(actual, slack).plus(slack).contradicts(actual)
        return needed.where(~(is_gross & is_wrong), 0)

    def _undecided(
        self, code: str, estimate: Estimate, want: Any, share: float, among: Tensor
    ) -> Tensor:
        """The entries that may be off by more than this share of the largest beside them."""
        size = largest_by_leaf(estimate.value.abs().nan_to_num(0, 0, 0), want)
        undecided = among & (MARGIN * estimate.error > (share * size).clamp(min=self._about_zero))
        self.notes |= {code} if undecided.any() else set()
        return undecided

    def _settled(
        self, about: About, want: Any, estimate: Estimate, actual: Tensor, undecided: Tensor
    ) -> Dispute | None:
        """The dispute, if some entry is contradicted and has no excuse."""
        wrong = estimate.contradicts(actual)
        if wrong.any():
            facts = self.trial, self.references, self.got, want, wrong, estimate, self._rounding
            dispute = Dispute(about, *facts)
            self.notes |= excuse(dispute)
            if dispute.open.any():
                return dispute
        skipped = wrong | undecided
        if not skipped.any():
            self.compared = True
            return None
        # Zeros beside the skipped entries, or an output that has none of them, prove too little.
        telling = ~skipped & (estimate.value != 0) & estimate.value.isfinite()
        pairs = zip(by_leaf(skipped, want), by_leaf(telling, want))
        self.compared |= any(bool(a.any() and b.any()) for a, b in pairs)
        return None

    @property
    def _about_zero(self) -> float:
        """A derivative below this is what rounding leaves of zero."""
        return 1e-9 * min(1.0, self.trial.case.output_scale or 1.0) if self.trial.order else 0.0

    def _is_trivial(self) -> bool:
        case, plain = self.trial.case, self.references.plain
        if self.trial.order:
            is_sound = not plain.error and "reference-is-wrong" not in self.notes
            sides = [self.got.value, *[plain.value] * is_sound]
            limit = self._about_zero
            return any(all(largest(y) <= limit for y in tree_leaves(side)) for side in sides)
        want = plain.value
        leaves = tree_leaves(want)
        if not case.layouts:
            return not any(leaf.numel() for leaf in leaves)
        layout = case.layouts[0]
        if layout.size < 2 or case.sample.in_place:
            return layout.size == 1 and not any(leaf.numel() for leaf in leaves)
        return has_constant_lanes(want, layout.out_dim)
