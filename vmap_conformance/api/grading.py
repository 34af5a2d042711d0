"""Decides whether one result makes a user's report fail."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from vmap_conformance.api.report import BEYOND_THE_EXAMPLE, ReportEntry
from vmap_conformance.checks.case import Case
from vmap_conformance.diagnose.blame import Blame, Rulings
from vmap_conformance.diagnose.cause import Cause, uses_own_rules
from vmap_conformance.diagnose.explanation import Explanation
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.knowledge.known_issues import LIMITATIONS
from vmap_conformance.results.result import Result, Status
from vmap_conformance.runner.evaluator import Evaluator
from vmap_conformance.runner.tally import Tally
from vmap_conformance.samples.mutations.table import changes_dtypes
from vmap_conformance.text import printable

# The refusals of a custom op or Function. Their place and remedy need to be found only once.
_SAME_UNDER_ANY_CHECK = LIMITATIONS | {"no-setup-context", "no-forward-ad", "no-derivative"}


@dataclass(frozen=True)
class Demands:
    """What the user asked of the function."""

    named: Collection[str]  # the checks that `checks` or `require` spells out
    required: Collection[str]
    known: Collection[str]  # the ids of the findings that are accepted
    allow_fallback: bool

    def objection(self, check: str, status: Status, is_made_up: bool, cause: Cause) -> str:
        """Why a fault fails the report; empty if it does not."""
        if not cause.is_torchs:
            if cause.place:
                return f"there is also a fault in your own code: {cause.place}"
            return "the fault is in your own code, or could not be traced to torch"
        if cause.findings and set(cause.findings) <= set(self.known):
            return ""
        is_silent = status in (Status.WRONG, Status.ACCEPTS)
        if not (check in self.named if is_made_up else is_silent or status is Status.CRASH):
            return ""
        ids = ", ".join(f'"{id}"' for id in cause.findings)
        return "the cause is torch's" + (f"; to accept it, pass known=[{ids}]" if ids else "")


def grade(
    evaluator: Evaluator, name: str, demands: Demands, earlier: Sequence[ReportEntry]
) -> ReportEntry:
    result, tally = evaluator.examine(name)
    suspects = {entry.where for entry in earlier if entry.status == Status.WRONG}

    def blame(result: Result, rulings: Rulings) -> Blame:
        return Blame(evaluator, result, rulings, suspects, bool(demands.known))

    def objection_to(rulings: Rulings, cause: Cause) -> str:
        case, ruling = rulings[0]
        return demands.objection(name, ruling.status, _is_made_up(name, case, ruling), cause)

    explanation, cause, objection = Explanation(result), Cause(), ""
    worst, *others = _alike(tally.faults) or [tally.worst]
    same = [entry for entry in earlier if (entry.status, entry.reason) == result.verdict]
    if same and result.status is Status.UNSUPPORTED and result.reason in _SAME_UNDER_ANY_CHECK:
        explanation = Explanation(result, (*same[0].facts, ("result", result.detail)))
    elif worst:
        explanation, cause = blame(result, worst).explanation()
        objection = objection_to(worst, cause) if result.status.is_fault else ""
    # A fault that fails nothing must not hide one that does.
    for rulings in (each for each in others if not objection and _may_fail(name, each, demands)):
        other = blame(_as_result(result, rulings), rulings)
        if objection_to(rulings, other.cause()):
            result, (explanation, cause) = other.result, other.explanation()
            objection = objection_to(rulings, cause)
    if name in demands.required and not (objection or (cause.findings and demands.known)):
        objection = _fails_on_the_plain_call(result, tally)
    if name == "vmap" and not objection:
        objection = _cannot_run(tally)
    is_slow = result.status is Status.FALLBACK and not demands.allow_fallback
    has_outputs = any(sample.eager.outputs for sample in evaluator.pools[0].own)
    return ReportEntry(
        name,
        result.status,
        result.reason,
        result.cases,
        result.detail,
        str(explanation) + (printable(f"\n  fails   {objection}") if objection else ""),
        explanation.script,
        cause.is_torchs if result.status.is_fault else result.reason in LIMITATIONS,
        fails=is_slow or bool(objection),
        is_conclusive=has_outputs and tally.compared_the_example,
        excused=result.excused,
        left_out=evaluator.left_out[name],
        where="".join(explanation.texts("where")),
        remedies=explanation.texts("remedy"),
        findings=explanation.texts("finding"),
        known=cause.findings,
    )


def _alike(faults: Rulings) -> list[Rulings]:
    """The faults in groups that probably share a cause, the worst and most ordinary first."""
    groups: dict[Hashable, list[tuple[Case, Ruling]]] = {}
    for case, ruling in faults:
        setting = changes_dtypes(case.sample), case.autocast, bool(case.special), case.strides
        groups.setdefault((ruling.status, ruling.codes, setting), []).append((case, ruling))

    def rank(group: Rulings) -> tuple[int, bool, bool]:
        _, ruling = group[0]
        is_plain = any(case.is_plain for case, _ in group)
        return -ruling.status.severity, "dtype" in ruling.codes, not is_plain

    return sorted(groups.values(), key=rank)


def _is_made_up(check: str, case: Case, ruling: Ruling) -> bool:
    """Whether the setting is the harness's: another dtype, autocast, no lanes or invalid input."""
    is_invalid = bool(case.special) or (ruling.status is Status.ACCEPTS and not case.randomness)
    is_invalid |= "unbatched-output" in ruling.codes  # only under an `out_dims` that we chose
    return check in BEYOND_THE_EXAMPLE or is_invalid or changes_dtypes(case.sample)


def _may_fail(check: str, rulings: Rulings, demands: Demands) -> bool:
    case, ruling = rulings[0]
    if_torchs = demands.objection(
        check, ruling.status, _is_made_up(check, case, ruling), Cause(True)
    )
    return bool(if_torchs) or uses_own_rules(check, case)


def _as_result(result: Result, rulings: Rulings) -> Result:
    case, ruling = rulings[0]
    reason = " ".join(sorted(ruling.codes))
    return replace(
        result, status=ruling.status, reason=reason, case=str(case), detail=ruling.detail
    )


def _fails_on_the_plain_call(result: Result, tally: Tally) -> str:
    plain = [(status, detail) for case, status, detail in tally.on_own_samples if case.is_plain]
    # Such checks as vmap_errors have no plain call, and must work as a whole.
    plain = plain or [(result.status, result.detail or result.reason)]
    status, detail = max(plain, key=lambda pair: pair[0].severity)
    if status is Status.UNTESTED and any(
        case.focus and part.works for case, part, _ in tally.on_own_samples
    ):
        return ""  # one entry spoiled the whole, but a closer look compared the others
    return "" if status.works else f"it is required, and the plain call is {status}: {detail}"


def _cannot_run(tally: Tally) -> str:
    """Batching a module's state alone does not count: that is no vmap over the user's data."""
    tried = [
        (case, status)
        for case, status, _ in tally.on_own_samples
        if case.sample.eager.outputs and case.batches_an_argument and status is not Status.UNTESTED
    ]
    if any(case.is_plain and status is Status.ERROR for case, status in tried):
        return "plain vmap raises"
    is_refused = tried and all(status in (Status.UNSUPPORTED, Status.ERROR) for _, status in tried)
    return "vmap refuses every layout that batches the example" if is_refused else ""
