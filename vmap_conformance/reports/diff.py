"""Changes between two targets or runs, as Markdown."""

from collections.abc import Iterator, Sequence

from vmap_conformance.reports.table import code, escaped, markdown_rows
from vmap_conformance.results.changes import Change, grouped


def as_markdown(title: str, changes: Sequence[Change]) -> Iterator[str]:
    yield f"## {escaped(title)}"
    if not changes:
        yield "\nNo changes."
    for kind, count, groups in grouped(changes):
        yield f"\n### {kind.capitalize()} ({count})\n"
        rows = [
            [code(g.op), " ".join(g.checks), *(escaped(str(v or "")) for v in (g.before, g.after))]
            for g in groups
        ]
        yield from markdown_rows(["op", "checks", "before", "after"], rows)
