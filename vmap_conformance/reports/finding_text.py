"""Findings as text for the terminal, and as the manual's page."""

from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent

from vmap_conformance.knowledge.affected_targets import AffectedTargets, Presence
from vmap_conformance.knowledge.findings import KINDS, Finding
from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.results.target import Target
from vmap_conformance.text import filled, listed, plural

_INTRODUCTION = """\
# Findings

Written by `vmap-conformance findings` from `vmap_conformance/knowledge/findings.toml`. Edit that
file, as [architecture.md](architecture.md#add-a-finding) describes.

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


def status_text(where: AffectedTargets | None) -> str:
    if where is None:
        return "These expect files do not show it."
    return f"{where.releases[:1].upper()}{where.releases[1:]}; {where.rules}."


def in_brief(finding: Finding, where: AffectedTargets | None) -> Iterator[str]:
    yield f"  - {finding.title} [{finding.id}]. {status_text(where)}"
    yield f"    When: {finding.when} Workaround: {finding.workaround}"


def in_full(finding: Finding, where: AffectedTargets | None, script: str) -> Iterator[str]:
    yield f"{finding.title} [{finding.id}, {finding.reach}]"
    yield finding.what
    yield f"When: {finding.when}"
    yield f"Workaround: {finding.workaround}"
    if where:
        yield status_text(where)
        yield f"Ops: {listed(where.ops, 12)}."
    yield from [f"In torch's source: {finding.source}"] * bool(finding.source)
    yield from (f"Upstream: {address}" for address in finding.upstream)
    yield f"Repro{f' for {finding.repro_op}' * bool(finding.repro_op)}, whose last line fails:"
    yield from ["", *indent(script, "\t").splitlines()]


def headline(
    known: KnownIssues, affected: Mapping[str, AffectedTargets], targets: Sequence[Target]
) -> str:
    """Counts the root causes in torch itself, for the newest release among the targets."""
    if not affected:
        return "No fault is on record."
    release = max(targets, key=lambda target: target.release).torch

    def targets_with(finding: Finding) -> list[Target]:
        results = affected[finding.id].results if finding.id in affected else {}
        return [t for t, keys in results.items() if keys and t.torch == release and not t.rules]

    def is_repaired(finding: Finding) -> bool:
        outcomes = {affected[finding.id].on(target).with_rules for target in targets_with(finding)}
        return outcomes - {Presence.NOT_RECORDED} == {Presence.ABSENT}

    counted = [f for f in known.findings.values() if f.kind != "test-op" and targets_with(f)]
    ordinary = [finding for finding in counted if finding.ordinary]
    corners = [finding for finding in counted if not finding.ordinary]
    silent = sum(finding.is_silent for finding in ordinary)
    repaired = [sum(map(is_repaired, some)) for some in (ordinary, corners)]
    return (
        f"The faults of torch {release} come from {plural(len(counted), 'root cause')}. "
        f"Ordinary calls can meet {len(ordinary)} of them, of which {silent} can give a wrong "
        f"result silently; the other {len(corners)} need a corner case. `batch_rules` fully "
        f"repairs {repaired[0]} of the ordinary ones and {repaired[1]} of the corners."
    )


def as_markdown(known: KnownIssues, affected: Mapping[str, AffectedTargets], summary: str) -> str:
    lines = [_INTRODUCTION.format(headline=filled(summary), preamble=known.preamble)]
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
        items["Status"] = status_text(where).replace("batch_rules", "`batch_rules`")
        items["Ops"] = listed([f"`{op}`" for op in where.ops], 12)
    if finding.source:
        items["In torch's source"] = finding.source
    if finding.upstream:
        items["Upstream"] = listed([f"<{address}>" for address in finding.upstream])
    items["Id"] = f"`{finding.id}`"
    yield from (filled(f"- {label}: {text}", hanging="  ") for label, text in items.items())
    yield f"\n```python\n{finding.repro}```\n"
