"""The root causes in the order of their harm, for `findings --rank` and the status page."""

from collections.abc import Iterable, Mapping

from vmap_conformance.knowledge.affected_targets import AffectedTargets
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.names import OpNames, shipped_index
from vmap_conformance.reports.finding_text import status_text
from vmap_conformance.text import plural

# By whether the finding is silent, and whether it is ordinary.
_HARMS = {
    (True, True): "Silently wrong, with ordinary calls",
    (True, False): "Silently wrong, in a corner case",
    (False, True): "Raises or crashes, with ordinary calls",
    (False, False): "Raises or crashes, in a corner case",
}
_TEST_OPS = "In torch's own test ops"


def ranked(
    findings: Iterable[Finding], affected: Mapping[str, AffectedTargets]
) -> dict[str, list[Finding]]:
    """By the name of their harm, worst first. Those with the most ops on record lead a group."""
    groups: dict[str, list[Finding]] = {harm: [] for harm in (*_HARMS.values(), _TEST_OPS)}
    for finding in sorted(findings, key=lambda finding: -count_ops(finding, affected)):
        harm = _HARMS[finding.is_silent, finding.ordinary]
        groups[_TEST_OPS if finding.kind == "test-op" else harm].append(finding)
    return {harm: group for harm, group in groups.items() if group}


def count_ops(finding: Finding, affected: Mapping[str, AffectedTargets]) -> int:
    """torch's test ops count only if it has no other, since no program calls them."""
    ops = affected[finding.id].ops if finding.id in affected else []
    public = [op for op in ops if not shipped_index().ops.get(op, OpNames()).is_test_op]
    return len(public or ops)


def as_markdown(findings: Iterable[Finding], affected: Mapping[str, AffectedTargets]) -> str:
    lines, place = [], 0
    for harm, group in ranked(findings, affected).items():
        lines += [f"## {harm}", ""]
        for finding in group:
            place += 1
            count = count_ops(finding, affected)
            ops = f" {plural(count, 'op')}." * bool(count)
            status = status_text(affected.get(finding.id))
            lines.append(f"{place}. {finding.title} [{finding.id}].{ops} {status}")
        lines.append("")
    return "\n".join([*lines, "`vmap-conformance findings --report ID` writes a bug report."])
