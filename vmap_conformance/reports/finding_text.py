"""Findings as text for the terminal, and as the manual's page."""

from collections.abc import Iterator, Mapping
from textwrap import indent

from vmap_conformance.knowledge.affected_targets import AffectedTargets, Presence
from vmap_conformance.knowledge.findings import KINDS, Finding
from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.text import filled, listed, plural

_INTRODUCTION = """\
# Findings

Written by `vmap-conformance findings` from `vmap_conformance/knowledge/findings.toml`. Edit that
file, as [lookup.md](lookup.md#editing-the-findings) describes.

{headline}

Each entry is one root cause, on CPU. **Ordinary calls** can meet it with everyday arguments, under
the transforms that it names. A **corner case** needs an unusual call, such as a 0-d tensor, a batch
of no lanes or `dim=()`. A lane is one element of a batch. The releases, the ops, and what
[`batch_rules`](batch-rules.md) repairs are taken from the expect files.
`vmap-conformance lookup NAME` finds the entries of an op, and [status.md](status.md) has every op
and check.

The last line of each snippet states what torch promises, and fails. The snippets start from this:

```python
{preamble}```
"""


def _status_text(where: AffectedTargets) -> str:
    return f"{where.releases[:1].upper()}{where.releases[1:]}; {where.rules}."


def in_brief(finding: Finding, where: AffectedTargets | None) -> Iterator[str]:
    seen = _status_text(where) if where else "These expect files do not show it."
    yield f"  - {finding.title} [{finding.id}]. {seen}"
    yield f"    When: {finding.when} Workaround: {finding.workaround}"


def in_full(finding: Finding, where: AffectedTargets | None, script: str) -> Iterator[str]:
    yield f"{finding.title} [{finding.id}, {finding.reach}]"
    yield finding.what
    yield f"When: {finding.when}"
    yield f"Workaround: {finding.workaround}"
    if where:
        yield _status_text(where)
        yield f"Ops: {listed(where.ops, 12)}."
    yield from (f"Upstream: {address}" for address in finding.upstream)
    yield "Repro, whose last line fails:"
    yield from ["", *indent(script, "\t").splitlines()]


def headline(known: KnownIssues, affected: Mapping[str, AffectedTargets]) -> str:
    """Counts the root causes in torch itself, for the earliest recorded release."""
    releases = {t.release: t.torch for where in affected.values() for t in where.presence}
    if not releases:
        return "No fault is on record."
    release = releases[min(releases)]

    def is_counted(finding: Finding) -> bool:
        results = affected[finding.id].results if finding.id in affected else {}
        is_present = any(keys for t, keys in results.items() if t.torch == release and not t.rules)
        return is_present and finding.kind != "test-op"

    counted = list(filter(is_counted, known.findings.values()))
    ordinary = [finding for finding in counted if finding.ordinary]
    corners = [finding for finding in counted if not finding.ordinary]
    silent = sum(finding.kind != "error" for finding in ordinary)

    def repaired(some: list[Finding]) -> int:
        return sum(affected[finding.id].with_rules is Presence.ABSENT for finding in some)

    return (
        f"The faults of torch {release} come from {plural(len(counted), 'root cause')}. "
        f"Ordinary calls can meet {len(ordinary)} of them, of which {silent} can give a wrong "
        f"result silently; the other {len(corners)} need a corner case. `batch_rules` fully "
        f"repairs {repaired(ordinary)} of the ordinary ones and {repaired(corners)} of the corners."
    )


def as_markdown(known: KnownIssues, affected: Mapping[str, AffectedTargets]) -> str:
    summary = filled(headline(known, affected))
    lines = [_INTRODUCTION.format(headline=summary, preamble=known.preamble)]
    findings = known.findings.values()
    for kind, heading in KINDS.items():
        entries = sorted((f for f in findings if f.kind == kind), key=lambda f: not f.ordinary)
        lines += [f"## {heading}\n"] * bool(entries)
        lines += ["\n".join(_entry(finding, affected.get(finding.id))) for finding in entries]
    return "\n".join(lines)


def _entry(finding: Finding, where: AffectedTargets | None) -> Iterator[str]:
    yield f'<a id="{finding.id}"></a>\n\n### {finding.title}\n'
    yield filled(f"**{finding.reach.capitalize()}.** {finding.what}") + "\n"
    items = {"When": finding.when, "Workaround": finding.workaround}
    if where:
        items["Status"] = _status_text(where).replace("batch_rules", "`batch_rules`")
        items["Ops"] = listed([f"`{op}`" for op in where.ops], 12)
    if finding.upstream:
        items["Upstream"] = listed([f"<{address}>" for address in finding.upstream])
    items["Id"] = f"`{finding.id}`"
    yield from (filled(f"- {label}: {text}", hanging="  ") for label, text in items.items())
    yield f"\n```python\n{finding.repro}```\n"
