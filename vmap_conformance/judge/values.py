"""Holds the values that a transform returned against each oracle, entry by entry."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import tree_leaves
from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.judge.answer import Answer
from vmap_conformance.judge.compare import (
    Tolerance,
    are_equal,
    by_leaf,
    describe,
    differing,
    entries,
)
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.excuses import excuse
from vmap_conformance.judge.references import References
from vmap_conformance.judge.ruling import (
    Evidence,
    Ruling,
    has_constant_lanes,
    no_verdict,
    shortfall,
    tolerance_of,
)
from vmap_conformance.ops.tensors import largest
from vmap_conformance.results.result import Status

_MAX_ENTRIES_IN_EVIDENCE = 8


class _Comparison(NamedTuple):
    """How the transform fared against one oracle."""

    counts: bool = False  # something was really compared
    excused: frozenset[str] = frozenset()
    lost: Dispute | None = None  # if some entry differs without an excuse


def judge_values(trial: Trial, got: Answer, references: References) -> Ruling:
    """`got` has the form of the plain reference, if that did not raise."""
    plain = _against_reference(trial, got, references)
    numeric = _against_differences(trial, got, references)
    excused = plain.excused | numeric.excused
    if plain.lost:
        ruling = _wrong_by_reference(plain.lost, bool(plain.excused), bool(numeric.lost))
        return replace(ruling, excused=excused)
    if numeric.lost:
        return replace(_wrong_by_differences(numeric.lost), excused=excused)
    if not (plain.counts or numeric.counts):
        return no_verdict(*excused)
    oracle = references.plain if plain.counts else got
    return Ruling(
        Status.PASS, compared=True, trivial=_is_trivial(trial, oracle.value), excused=excused
    )


def _against_reference(trial: Trial, got: Answer, references: References) -> _Comparison:
    if references.plain.error:
        return _Comparison(excused=frozenset(["reference-raises"]))
    want = references.plain.value
    if are_equal(got.value, want):
        return _Comparison(counts=True)
    differ = differing(got.value, want, tolerance_of(trial), trial.case.projected)
    if not differ.any() and entries(want).isnan().all():
        return _Comparison(excused=frozenset(["all-nan"]))
    return _settle(Dispute(About.REFERENCE, trial, references, got, want, differ))


def _against_differences(trial: Trial, got: Answer, references: References) -> _Comparison:
    if trial.promise is not Promise.DERIVATIVE:
        return _Comparison()
    if not references.wants_differences:
        return _Comparison(excused=frozenset(["differences-off"]))
    differences = references.differences
    values = got.entries_like(differences.values) if differences else None
    if differences is None or values is None:
        return _Comparison(excused=frozenset(["no-finite-differences"]))
    want, differ = differences.answer.value, ~differences.agree_with(values)
    return _settle(Dispute(About.DIFFERENCES, trial, references, got, want, differ))


def _settle(dispute: Dispute) -> _Comparison:
    differ = dispute.open
    if not differ.any():
        return _Comparison(counts=True)
    excused = excuse(dispute)
    if dispute.open.any():
        return _Comparison(True, excused, dispute)
    if "autograd-is-wrong" in excused and dispute.trial.promise is Promise.EQUALS:
        return _Comparison(True, excused)  # it was held against reverse mode instead
    # Zeros beside the excused entries, or an output that no excuse touched, prove too little.
    telling = ~differ & (dispute.want != 0) & dispute.want.isfinite()
    pairs = zip(by_leaf(differ, dispute.wanted), by_leaf(telling, dispute.wanted))
    return _Comparison(any(bool(a.any() and b.any()) for a, b in pairs), excused)


def _wrong_by_reference(dispute: Dispute, others_excused: bool, differences_concur: bool) -> Ruling:
    got, want = dispute.answer.value, dispute.wanted
    kind, text = describe(got, want, dispute.open)
    text += "; finite differences side with plain autograd" * differences_concur
    evidence = _singled_out(dispute.open, dispute.gap, dispute.want)
    if not others_excused:
        rtol, atol = tolerance_of(dispute.trial)
        atol = max(
            atol, min(rtol * largest(dispute.want), float(dispute.gap[dispute.open].max()) / 100)
        )
        evidence = Evidence(Tolerance(rtol, atol))
    return shortfall(Status.WRONG, kind, text, got=got, want=want, evidence=evidence)


def _wrong_by_differences(dispute: Dispute) -> Ruling:
    oracle, got, wrong = _fairest_differences(dispute), dispute.answer.value, dispute.open
    plain = dispute.references.plain
    if not plain.error and (backed := wrong & oracle.agree_with(entries(plain.value))).any():
        # Autograd was too unsteady at this point to convict alone, but it was right.
        against_plain = Dispute(
            About.REFERENCE, dispute.trial, dispute.references, dispute.answer, plain.value, backed
        )
        return _wrong_by_reference(against_plain, others_excused=True, differences_concur=True)
    _, text = describe(got, oracle.answer.value, wrong)
    code = "derivative" if dispute.got[wrong].isfinite().all() else "derivative-nan"
    gap = (dispute.got - oracle.values).abs().nan_to_num(torch.inf, torch.inf)
    evidence = _singled_out(wrong, gap, oracle.values)._replace(differences=oracle.forms())
    detail = f"{text} by finite differences; plain autograd does no better"
    return shortfall(
        Status.WRONG, code, detail, got=got, want=oracle.answer.value, evidence=evidence
    )


def _fairest_differences(dispute: Dispute) -> FiniteDifferences:
    """Those that honour a stopped gradient, if one bears on the entries in question."""
    plain, held = dispute.references.differences, dispute.references.differences_as_reverse_mode
    assert plain
    return held if held and not held.agree_with(plain.values)[dispute.open].all() else plain


def _singled_out(wrong: Tensor, gap: Tensor, want: Tensor) -> Evidence:
    """The entries that are furthest off, with a tolerance that a mended result would meet."""
    ranked = gap.where(wrong, -1).argsort(descending=True, stable=True)
    worst = ranked[: min(int(wrong.sum()), _MAX_ENTRIES_IN_EVIDENCE)]
    furthest = float(gap[worst[0]])
    atol = furthest / 4 if furthest < torch.inf else 0.02 * max(largest(want), 1e-3)
    return Evidence(Tolerance(0, atol), sorted(worst.tolist()))


def _is_trivial(trial: Trial, want: Any) -> bool:
    if trial.order:
        return largest(entries(want)) <= 1e-9 * min(1.0, trial.case.output_scale or 1.0)
    leaves = tree_leaves(want)
    if not trial.case.layouts:
        return not any(leaf.numel() for leaf in leaves)
    layout = trial.case.layouts[0]
    if layout.size < 2 or trial.case.sample.in_place:
        return layout.size == 1 and not any(leaf.numel() for leaf in leaves)
    return has_constant_lanes(want, layout.out_dim)
