"""Plain lines for the terminal."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from vmap_conformance.results.changes import Change, grouped
from vmap_conformance.results.result import Key, Result, Status, Verdict
from vmap_conformance.text import plural, printable

_MAX_WITH_EVIDENCE = 25


def evidence(result: Result) -> list[str]:
    return [printable(line) for line in (result.case, result.detail) if line]


def mismatch(result: Result, expected: Verdict | None, accept_command: str) -> str:
    lines = [
        f"{result.op} under {result.check}",
        f"expected: {expected or 'nothing; there is no entry'}",
        f"observed: {result.verdict}",
        *(f"  {line}" for line in evidence(result)),
        f"to accept: {accept_command}",
    ]
    return "\n".join(lines)


def changes(found: Sequence[Change], results: Mapping[Key, Result]) -> Iterator[str]:
    """The changes by kind. The first few faults among them come with their case."""
    shown = 0
    for kind, count, groups in grouped(found):
        yield f"{kind.capitalize()} ({count})"
        for op, before, after, checks in groups:
            arrow = f"{before} -> {after}" if before and after else before or after
            yield printable(f"  {op} {' '.join(checks)}: {arrow}")
            result = results.get(Key(op, checks[0]))
            if result and result.status.is_fault and shown < _MAX_WITH_EVIDENCE:
                shown += 1
                yield from (f"      {line}" for line in evidence(result))


def counts(results: Collection[Result]) -> str:
    statuses = Counter(result.status for result in results)
    ops = len({result.op for result in results})
    parts = ", ".join(f"{statuses[status]} {status}" for status in Status if statuses[status])
    return f"{plural(statuses.total(), 'result')} of {plural(ops, 'op')}: {parts}"


def update_ending(path: Path, found: Sequence[Change] | None, dry_run: bool) -> str:
    if found is None:
        return f"{path} is left as it was."
    if not found:
        return f"{path} is up to date."
    return f"{'Would write' if dry_run else 'Wrote'} {plural(len(found), 'change')} to {path}."
