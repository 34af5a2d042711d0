"""What the status page knows, as the JSON that `assets/data.js` unpacks.

Whatever takes judgement is decided here, by the code that the other commands use: the causes of a
cell, the kind of a change, and what a name or a word means. The page only selects and draws.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import permutations
from typing import Generic, NamedTuple, TypeVar

from vmap_conformance.knowledge import glossary, name_keys
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.name_search import Meaning, NameSearch
from vmap_conformance.knowledge.names import SUPPORT, NameIndex, OpNames, index_for
from vmap_conformance.reports.table import Table
from vmap_conformance.results.changes import Change, Kind, checks_covered
from vmap_conformance.results.result import Key, Status, Verdict
from vmap_conformance.results.target import Target

Value = TypeVar("Value", bound=Hashable)


class _Numbering(Generic[Value]):
    """Most values occur many times, so the page holds each once and refers to it by number."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}

    def __call__(self, value: Value) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    @property
    def values(self) -> list[Value]:
        return list(self._numbers)


class _Cell(NamedTuple):
    verdict: int
    note: str
    causes: tuple[str, ...]


def page_data(table: Table) -> dict[str, object]:
    own_ops = not table.known.findings
    index = index_for(own_ops)
    names = {op: index.ops.get(op, OpNames()) for rows in table.rows.values() for op in rows}
    ops = sorted(names, key=lambda op: _place_in_list(op, names[op]))
    return {
        "ownOps": own_ops,
        "groups": table.groups,
        "checks": {check: glossary.about_check(check) for check in table.checks},
        "statuses": {s: {"meaning": glossary.STATUSES[s], "isFault": s.is_fault} for s in Status},
        "terms": glossary.TERMS,
        "kinds": list(Kind),
        "preamble": table.known.preamble,
        **_names(index, {op: names[op] for op in ops}),
        **_results(table, ops),
    }


def _place_in_list(op: str, names: OpNames) -> tuple[bool, bool, str]:
    """Public ops, then private ones, then torch's test ops."""
    return names.is_test_op, op.startswith(("_", "torch.")), op.lower()


def _names(index: NameIndex, by_op: dict[str, OpNames]) -> dict[str, object]:
    overload: _Numbering[str] = _Numbering()
    ops = [
        {
            "name": op,
            "isTest": names.is_test_op,
            "spellings": names.spellings,
            "modules": names.modules,
            "overloads": [overload(name) for name in names.overloads],
            "forward": [overload(name) for name in names.forward],
            "backward": [overload(name) for name in names.backward],
        }
        for op, names in by_op.items()
    ]
    return {
        "ops": ops,
        "search": _search(index, list(by_op), overload.values),
        "overloads": [(name, index.support.get(name)) for name in overload.values],
        "support": {kind: f"In torch {index.torch}, {text}." for kind, text in SUPPORT.items()},
    }


def _search(index: NameIndex, ops: list[str], overloads: list[str]) -> dict[str, object]:
    """The rules and the table of `lookup`'s search, for `assets/names.js` to apply."""
    search = NameSearch(index, sorted({*index.ops, *ops}))
    meaning: _Numbering[Meaning] = _Numbering()
    table = {key: meaning(find()) for key, find in search.table.items()}
    op_numbers = {op: number for number, op in enumerate(ops)}
    overload_numbers = {name: number for number, name in enumerate(overloads)}

    def numbers(names: Iterable[str], known: dict[str, int]) -> list[int]:
        return sorted(known[name] for name in names if name in known)

    def for_javascript(result: str) -> str:
        return result.replace("\\", "$")

    return {
        "codeToName": [(p.pattern, for_javascript(result)) for p, result in name_keys.CODE_TO_NAME],
        "nameToKey": [(p.pattern, for_javascript(result)) for p, result in name_keys.NAME_TO_KEY],
        "variants": [(when, p, for_javascript(result)) for when, p, result in name_keys.VARIANTS],
        "message": name_keys.MESSAGE,
        "namesInMessage": name_keys.NAMES_IN_MESSAGE,
        "maxNamesInMessage": name_keys.MAX_NAMES_IN_MESSAGE,
        "table": table,
        "meanings": [
            (each.name, numbers(each.ops, op_numbers), numbers(each.overloads, overload_numbers))
            for each in meaning.values
        ],
    }


def _results(table: Table, ops: Sequence[str]) -> dict[str, object]:
    """A target has a row for each op, a row has a cell for each check, and a cell has a verdict."""
    verdict: _Numbering[Verdict] = _Numbering()
    cell: _Numbering[_Cell] = _Numbering()
    row: _Numbering[tuple[int | None, ...]] = _Numbering()
    checks = table.checks
    seen: dict[tuple[str, str], set[int]] = defaultdict(set)

    def row_of(target: Target, op: str) -> int | None:
        cells = {}
        for each in table.rows[target].get(op, ()):
            number = verdict(Verdict(each.status, each.reason))
            causes = tuple(finding.id for finding in table.causes(target, op, each))
            cells[each.check] = cell(_Cell(number, each.note, causes))
            seen[op, each.check].add(number)
        return row(tuple(map(cells.get, checks))) if cells else None

    targets = [
        {**_target(table, target), "rows": [row_of(target, op) for op in ops]}
        for target in table.rows
    ]
    causes = {name for each in cell.values for name in each.causes}
    return {
        "targets": targets,
        "rows": row.values,
        "cells": cell.values,
        "verdicts": [
            (status, {code: glossary.about_reason(status, code) for code in reason.split()})
            for status, reason in verdict.values
        ],
        "changes": _changes(verdict.values, seen.values()),
        "findings": [_finding(table, f) for f in table.known.findings.values() if f.id in causes],
    }


def _target(table: Table, target: Target) -> dict[str, object]:
    rows, totals = table.rows[target], table.totals[target]
    is_whole = sum(map(len, rows.values())) == sum(counts.total() for counts in totals.values())
    verdicts = {
        Key(op, cell.check): Verdict(cell.status) for op, row in rows.items() for cell in row
    }
    return {
        **vars(target),
        "name": str(target),
        "totals": totals,
        "isWhole": is_whole,  # `table --status` leaves results out
        "covered": checks_covered(verdicts, is_whole and target not in table.partial),
        "isPartial": target in table.partial,
    }


def _changes(verdicts: Sequence[Verdict], seen: Iterable[set[int]]) -> dict[str, Kind]:
    """The kind of each change that some result shows between any two targets."""
    pairs = sorted({pair for numbers in seen for pair in permutations(numbers, 2)})
    return {
        f"{old} {new}": Change(Key("", ""), verdicts[old], verdicts[new]).kind
        for old, new in pairs
        if not verdicts[new].same_as(verdicts[old])
    }


def _finding(table: Table, finding: Finding) -> dict[str, object]:
    shown = ("id", "title", "ordinary", "what", "when", "workaround", "repro", "errors", "upstream")
    where = table.affected[finding.id]
    fields = {field: getattr(finding, field) for field in shown}
    return {**fields, "releases": where.releases, "rules": where.rules}
