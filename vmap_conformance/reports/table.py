"""The status table: its content, and its Markdown, CSV and JSON forms."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vmap_conformance.errors import UsageError
from vmap_conformance.records.notes import Notes, read_notes
from vmap_conformance.records.options import select
from vmap_conformance.records.result import CHECK_NAMES, Key, Status, Verdict, Verdicts
from vmap_conformance.records.store import Store
from vmap_conformance.records.target import Target

_COLUMNS = ("target", "op", "check", "status", "reason", "note")


@dataclass(frozen=True)
class Table:
    verdicts: dict[Target, Verdicts]
    notes: Notes
    # Taken before any filter on statuses, so that denominators stay true.
    totals: dict[Target, dict[str, Counter[Status]]]

    @classmethod
    def load(
        cls,
        store: Store,
        targets: str | None = None,
        ops: str | None = None,
        checks: str | None = None,
        statuses: str | None = None,
    ) -> "Table":
        """The filters are comma-separated names and globs."""
        everything = {target: store.read(target) for target in _select_targets(store, targets)}
        names = sorted({key.op for found in everything.values() for key in found})
        chosen_ops = set(select("op", ops, names))
        chosen_checks = select("check", checks, CHECK_NAMES)
        chosen_statuses = select("status", statuses, [status.value for status in Status])
        verdicts, totals = {}, {}
        for target, found in everything.items():
            kept = {
                k: v for k, v in found.items() if k.op in chosen_ops and k.check in chosen_checks
            }
            counts: dict[str, Counter[Status]] = {check: Counter() for check in chosen_checks}
            for key, verdict in kept.items():
                counts[key.check][verdict.status] += 1
            totals[target] = {check: count for check, count in counts.items() if count}
            verdicts[target] = {k: v for k, v in kept.items() if v.status in chosen_statuses}
        return cls(verdicts, read_notes(store.folder), totals)

    def rows(self) -> Iterator[tuple[str, ...]]:
        for target, verdicts in self.verdicts.items():
            name = str(target)
            for key in sorted(verdicts, key=lambda key: (key.op, CHECK_NAMES.index(key.check))):
                verdict = verdicts[key]
                yield name, *key, verdict.status.value, verdict.reason, self.note(key, verdict)

    def note(self, key: Key, verdict: Verdict) -> str:
        """A note explains a shortfall, so it is dropped where a release or a rule has mended it."""
        return "" if verdict.status is Status.PASS else self.notes.about(key)


def _select_targets(store: Store, patterns: str | None) -> list[Target]:
    recorded = store.targets()
    if not recorded:
        raise UsageError(f"{store.folder} holds no expect files; `update` writes them")
    names = [str(target) for target in recorded]
    if patterns is not None:
        # A release alone stands for all its targets.
        patterns = ",".join(
            f"{p}/*" if any(fnmatchcase(name, f"{p}/*") for name in names) else p
            for p in patterns.split(",")
        )
    chosen = select("target", patterns, names)
    return [target for target in recorded if str(target) in chosen]


def as_json(table: Table) -> str:
    results = [dict(zip(_COLUMNS, row)) for row in table.rows()]
    totals = {str(target): counts for target, counts in table.totals.items()}
    return json.dumps({"totals": totals, "results": results}) + "\n"


def as_csv(table: Table) -> str:
    def inert(text: str) -> str:
        # A spreadsheet would run these as formulas.
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerows([_COLUMNS, *(map(inert, row) for row in table.rows())])
    return out.getvalue()


def as_markdown(table: Table) -> str:
    lines = ["# Status of each op", "", "Written by `vmap-conformance table`."]
    for target, totals in table.totals.items():
        lines += ["", f"## Totals for {escaped(str(target))}", "", *_totals(totals)]
    for target in table.verdicts:
        if not (target.rules and target.stock in table.verdicts):
            lines += ["", f"## Ops for {escaped(str(target))}", "", *_grid(table, target)]
    return "\n".join(lines) + "\n"


def _totals(totals: dict[str, Counter[Status]]) -> Iterator[str]:
    overall = sum(totals.values(), Counter())
    statuses = [status for status in Status if overall[status]]
    rows = [
        [name, str(counts.total()), *(f"{counts[s]}/{counts.total()}" for s in statuses)]
        for name, counts in {**totals, "all": overall}.items()
    ]
    return markdown_rows(["check", "results", *statuses], rows)


def _grid(table: Table, target: Target) -> Iterator[str]:
    twin = next((t for t in table.verdicts if t.rules and t.stock == target), None)
    verdicts = table.verdicts[target]
    with_rules = table.verdicts[twin] if twin else {}
    checks = list(table.totals[target])
    if twin:
        yield "Where `batch_rules` changes a status, the cell reads stock -> with the rules."
        yield ""

    def row(op: str) -> list[str]:
        keys = [Key(op, check) for check in checks]
        cells = [_cell(verdicts.get(key), with_rules.get(key)) for key in keys]
        notes = dict.fromkeys(table.note(key, verdicts[key]) for key in keys if key in verdicts)
        reasons = dict.fromkeys(
            str(verdict)
            for verdict in filter(None, map(verdicts.get, keys))
            if verdict.status.severity > Status.PASS.severity
        )
        return [code(op), *cells, escaped("; ".join(filter(None, [*reasons, *notes])))]

    ops = sorted({key.op for key in (*verdicts, *with_rules)})
    yield from markdown_rows(["op", *checks, "reasons and notes"], map(row, ops))


def _cell(stock: Verdict | None, with_rules: Verdict | None) -> str:
    statuses = dict.fromkeys(verdict.status for verdict in (stock, with_rules) if verdict)
    text = " -> ".join(f"**{status}**" if status.is_fault else status for status in statuses)
    return text if stock or not text else f"-> {text}"


def markdown_rows(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (head, ["---"] * len(head), *rows):
        yield f"| {' | '.join(cells)} |"


def escaped(text: str) -> str:
    # An underscore inside a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", text)


def code(text: str) -> str:
    return escaped(text) if re.search(r"[`|\\<]", text) else f"`{text}`"
