"""The status table: its content, and its Markdown form."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge.affected_targets import AffectedTargets, affected_targets
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import KnownIssues, known_issues_of
from vmap_conformance.knowledge.selection import select, select_ops
from vmap_conformance.results.check_names import in_groups, in_order, select_checks
from vmap_conformance.results.result import Grid, Status, Verdict
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import Target

PARTIAL_NOTICE = "Only some of the ops or checks were run for this target."
_MAX_COLUMNS = 18  # a table of more checks is split by their groups
_UNREMARKABLE = (Status.PASS, Status.UNTESTED)


class Cell(NamedTuple):
    check: str
    status: Status
    reason: str
    note: str


Row = tuple[Cell, ...]  # one op's results, in the order of the checks


@dataclass(frozen=True)
class Table:
    """The results to show. Many ops have equal rows, so the formats cache their work by row."""

    rows: dict[Target, dict[str, Row]]  # by op, in alphabetical order
    # Taken before any filter on statuses, so that denominators stay true.
    totals: dict[Target, dict[str, Counter[Status]]]
    known: KnownIssues = field(default_factory=KnownIssues)
    # By id. Taken from every recorded target and op, whatever the filters.
    affected: dict[str, AffectedTargets] = field(default_factory=dict)
    partial: Sequence[Target] = ()  # whose files hold only some of the ops or checks
    grids: dict[Target, Grid] = field(default_factory=dict)  # of the chosen targets, unfiltered

    def title(self, target: Target) -> str:
        return f"{target}{' (partial)' * (target in self.partial)}"

    def causes(self, target: Target, op: str, cell: Cell) -> tuple[Finding, ...]:
        """The findings behind a cell, ordinary ones first."""
        verdict = Verdict(cell.status, cell.reason)
        return self.known.behind(op, cell.check, verdict, target.dtype)

    @property
    def groups(self) -> dict[str, list[str]]:
        return in_groups(check for totals in self.totals.values() for check in totals)

    @property
    def checks(self) -> list[str]:
        return [check for group in self.groups.values() for check in group]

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
        grids = store.grids(_select_targets(store, targets))
        own_ops = store.own_ops
        chosen_ops = select_ops(sorted(set().union(*grids.values())), ops, own_ops=own_ops)
        recorded = {check for grid in grids.values() for row in grid.values() for check in row}
        chosen_checks = select_checks(checks, in_order(recorded))
        chosen_statuses = select("status", statuses, [status.value for status in Status])
        known = known_issues_of(store)

        @cache
        def row_of(verdicts: tuple[Verdict | None, ...], texts: tuple[str | None, ...]) -> Row:
            # A note is about a problem, so it is dropped where the result is `pass`.
            return tuple(
                Cell(check, *verdict, note if note and verdict.status is not Status.PASS else "")
                for check, verdict, note in zip(chosen_checks, verdicts, texts)
                if verdict
            )

        @cache
        def shown(row: Row) -> Row:
            return tuple(cell for cell in row if cell.status in chosen_statuses)

        noted = {op: tuple(map(known.notes.on_op(op).get, chosen_checks)) for op in chosen_ops}
        rows, totals = {}, {}
        for target, grid in grids.items():
            whole = {
                op: row_of(tuple(map(grid[op].get, chosen_checks)), noted[op])
                for op in chosen_ops
                if op in grid
            }
            totals[target] = _count(whole.values())
            rows[target] = {op: kept for op, row in whole.items() if (kept := shown(row))}
        others = store.grids([target for target in store.targets() if target not in grids])
        partial = [target for target in grids if store.is_partial(target)]
        return cls(rows, totals, known, affected_targets(known, grids | others), partial, grids)


def _count(rows: Iterable[Row]) -> dict[str, Counter[Status]]:
    counts: dict[str, Counter[Status]] = defaultdict(Counter)
    for row, times in Counter(rows).items():
        for cell in row:
            counts[cell.check][cell.status] += times
    return {check: counts[check] for check in in_order(counts)}


def _select_targets(store: Store, patterns: str | None) -> list[Target]:
    recorded = store.targets()
    if not recorded:
        raise UsageError(f"{store.folder} holds no expect files; `update` writes them")
    names = [str(target) for target in recorded]

    def spelled_out(pattern: str) -> str:
        """`newest` stands for that release, and a release alone for all its targets."""
        pattern = re.sub(r"^\s*newest\b", f"torch-{recorded[-1].torch}", pattern)
        is_a_release = any(fnmatchcase(name, f"{pattern}/*") for name in names)
        return f"{pattern}/*" if is_a_release else pattern

    chosen = select("target", patterns and ",".join(map(spelled_out, patterns.split(","))), names)
    return [target for target in recorded if str(target) in chosen]


@cache
def has_a_fault(row: Row) -> bool:
    return any(cell.status.is_fault for cell in row)


def as_markdown(table: Table) -> str:
    lines = ["# Status of each op", "", "Written by `vmap-conformance table`."]
    if table.affected:
        lines[-1] += " `vmap-conformance lookup ID` shows a finding in full."
    for target, totals in table.totals.items():
        lines += ["", f"## Totals for {escaped(table.title(target))}", ""]
        lines += [PARTIAL_NOTICE, ""] * (target in table.partial) + [*_totals(totals)]
    for target in table.rows:
        if not (target.rules and target.stock in table.rows):
            lines += ["", f"## Ops for {escaped(table.title(target))}", "", *_grid(table, target)]
    return "\n".join(lines).rstrip() + "\n"


def _totals(totals: dict[str, Counter[Status]]) -> Iterator[str]:
    overall = sum(totals.values(), Counter())
    statuses = [status for status in Status if overall[status]]
    rows = [
        [name, str(counts.total()), *(f"{counts[s]}/{counts.total()}" for s in statuses)]
        for name, counts in {**totals, "all": overall}.items()
    ]
    return markdown_rows(["check", "results", *statuses], rows)


def _grid(table: Table, target: Target) -> Iterator[str]:
    twin = next((t for t in table.rows if t.rules and t.stock == target), None)
    rows, with_rules = table.rows[target], table.rows[twin] if twin else {}
    checks = tuple(table.totals[target])

    def sides(op: str) -> tuple[Row, Row]:
        return rows.get(op, ()), with_rules.get(op, ())

    if twin:
        yield "Where `batch_rules` changes a status, the cell reads stock -> with the rules."
        yield ""
    groups = in_groups(checks) if len(checks) > _MAX_COLUMNS else {"": list(checks)}
    for title, group in groups.items():
        yield from [f"### {title}", ""] if title else []
        lines = (
            [code(op), *_columns(tuple(group), *sides(op), _causes(table, target, op, group))]
            for op in sorted({*rows, *with_rules})
        )
        yield from markdown_rows(["op", *group, "reasons and notes"], lines)
        yield from [""] if title else []


def _causes(table: Table, target: Target, op: str, checks: Sequence[str]) -> tuple[Finding, ...]:
    row = table.rows[target].get(op, ())
    cells = [cell for cell in row if cell.check in checks] if has_a_fault(row) else []
    return tuple(dict.fromkeys(f for cell in cells for f in table.causes(target, op, cell)))


@cache
def _columns(
    checks: Sequence[str], stock: Row, with_rules: Row, causes: Sequence[Finding]
) -> list[str]:
    stock = tuple(cell for cell in stock if cell.check in checks)
    before, after = ({cell.check: cell.status for cell in row} for row in (stock, with_rules))
    reasons = [str(Verdict(c.status, c.reason)) for c in stock if c.status not in _UNREMARKABLE]
    remarks = [*dict.fromkeys(reasons), *dict.fromkeys(cell.note for cell in stock if cell.note)]
    statuses = map(_status_text, map(before.get, checks), map(after.get, checks))
    whens = [f"{f.reach} `{f.id}`: {f.when}".replace("|", "\\|") for f in causes]
    return [*statuses, "; ".join([*map(escaped, remarks), *(w.rstrip(".") for w in whens)])]


@cache
def _status_text(stock: Status | None, with_rules: Status | None) -> str:
    statuses = dict.fromkeys(filter(None, (stock, with_rules)))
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
