"""Decides whether one result makes a user's report fail."""

from collections.abc import Iterable

from vmap_conformance.api.report import BEYOND_THE_EXAMPLE, ReportEntry
from vmap_conformance.diagnose.blame import explain_with_blame
from vmap_conformance.diagnose.explanation import rules_of
from vmap_conformance.knowledge.known_issues import LIMITATIONS
from vmap_conformance.results.result import Result, Status
from vmap_conformance.runner.evaluator import Evaluator
from vmap_conformance.runner.tally import Tally
from vmap_conformance.text import printable


def grade(
    evaluator: Evaluator,
    name: str,
    was_named: bool,
    is_required: bool,
    allow_fallback: bool,
    earlier: Iterable[ReportEntry],
) -> ReportEntry:
    result, tally = evaluator.examine(name)
    suspects = {entry.where for entry in earlier if entry.status == Status.WRONG}
    explanation = explain_with_blame(evaluator, result, tally, suspects)
    is_limitation = not LIMITATIONS.isdisjoint(result.reason.split())
    if result.status.is_fault and name in BEYOND_THE_EXAMPLE and not was_named:
        # Many of torch's own rules fail there, which a function without a rule cannot help.
        is_limitation = "vmap" not in rules_of(evaluator.pools[0].own[0])
    objection = _fails_on_the_plain_call(result, tally) if is_required else ""
    if name == "vmap" and not objection:
        objection = _refuses_every_layout(tally)
    is_slow = result.status is Status.FALLBACK and not allow_fallback
    has_outputs = any(sample.eager.outputs for sample in evaluator.pools[0].own)
    return ReportEntry(
        name,
        result.status,
        result.reason,
        result.cases,
        result.detail,
        str(explanation) + (printable(f"\n  fails   {objection}") if objection else ""),
        explanation.script,
        is_limitation,
        fails=is_slow or bool(objection) or (result.status.is_fault and not is_limitation),
        is_conclusive=has_outputs and tally.compared_the_example,
        excused=result.excused,
        left_out=evaluator.left_out[name],
        where="".join(explanation.texts("where")),
        remedies=explanation.texts("remedy"),
        findings=explanation.texts("finding"),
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


def _refuses_every_layout(tally: Tally) -> str:
    """Batching a module's state alone does not count: that is no vmap over the user's data."""
    statuses = {
        status
        for case, status, _ in tally.on_own_samples
        if case.sample.eager.outputs and case.batches_an_argument
    }
    is_refused = statuses - {Status.UNTESTED} == {Status.UNSUPPORTED}
    return "vmap refuses every layout that batches the example" if is_refused else ""
