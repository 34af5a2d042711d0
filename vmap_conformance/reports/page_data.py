"""What the status page knows, as the JSON that `assets/data.js` unpacks.

Whatever takes judgement is decided here, by the code that the other commands use: the causes of a
cell, an op's verdict, the rank of a finding, the kind of a change, and what a name or a word means.
The page only selects and draws.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import Generic, NamedTuple, TypeVar

from vmap_conformance.knowledge import glossary, name_keys, tracebacks
from vmap_conformance.knowledge.affected_targets import AffectedTargets, Presence, dtype_rank
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.name_search import Meaning, NameSearch
from vmap_conformance.knowledge.names import SUPPORT, NameIndex, OpNames, index_for
from vmap_conformance.knowledge.pitfalls import PITFALLS
from vmap_conformance.knowledge.refusals import REFUSALS
from vmap_conformance.reports import root_causes
from vmap_conformance.reports.finding_text import status_text
from vmap_conformance.reports.safety import EVERYDAY_CHECKS, OpResults, Safety
from vmap_conformance.reports.table import Table
from vmap_conformance.results.changes import Change, Kind, checks_covered
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Key, Status, Verdict
from vmap_conformance.results.target import ALL_TARGETS, Target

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


class _Safeties(_Numbering[tuple[tuple[str, ...], ...]]):
    """Verdicts as `lookup` gives them, from all results, whatever the page leaves out."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self._table = table

    def by_target(self, ops: Sequence[str], name: str = "") -> list[int]:
        results = OpResults(ops, self._table.grids, self._table.known, name)
        found = map(results.checks_by_safety, self._table.rows)
        return [self(tuple((s.name, *checks[s]) for s in Safety if checks[s])) for checks in found]

    def of_module(self, meaning: Meaning) -> list[int] | None:
        """None unless it has pitfalls, which the results of its ops cannot show."""
        pitfalls = OpResults(meaning.ops, {}, self._table.known, meaning.name).pitfalls
        return self.by_target(meaning.ops, meaning.name) if pitfalls else None


class _Cell(NamedTuple):
    verdict: int
    note: str
    causes: tuple[str, ...]


def page_data(table: Table) -> dict[str, object]:
    own_ops = not table.known.findings
    index = index_for(own_ops)
    names = {op: index.ops.get(op, OpNames()) for rows in table.rows.values() for op in rows}
    ops = sorted(names, key=lambda op: _place_in_list(op, names[op]))
    safeties = _Safeties(table)
    return {
        "ownOps": own_ops,
        "groups": table.groups,
        "checks": table.checks,
        "aboutChecks": {c: glossary.about_check(c) for c in (*DEFAULT_CHECKS, *table.checks)},
        "dtypes": sorted({dtype for dtype, _ in ALL_TARGETS}, key=dtype_rank),
        "statuses": {s: {"meaning": glossary.STATUSES[s], "isFault": s.is_fault} for s in Status},
        "terms": glossary.TERMS,
        "kinds": list(Kind),
        "words": glossary.words(),
        "obstacles": _obstacles(),
        "fallbackWarning": glossary.FALLBACK_WARNING,
        "noTransform": glossary.NO_TRANSFORM,
        "traceback": tracebacks.TRACEBACK,
        "ofATransform": tracebacks.OF_A_TRANSFORM,
        "findings": list(_findings(table)),
        **_names(index, {op: names[op] for op in ops}, safeties),
        **_results(table, ops),
        "safeties": safeties.values,
        "safetyWords": {each.name: each.value for each in Safety},
        "everydayChecks": EVERYDAY_CHECKS,
    }


def _obstacles() -> list[Mapping[str, object]]:
    """In the order in which `KnownIssues.quoted_in` tries them."""
    return [
        *(
            {
                "signs": list(p.signs.items()),
                "names": f"{p.names}|{p.id}",
                "advice": p.advice,
                "isLifted": p.is_lifted_by_the_rules,
            }
            for p in PITFALLS
        ),
        *({"signs": [(m, "") for m in r.messages.values()], "advice": r.advice} for r in REFUSALS),
    ]


def _place_in_list(op: str, names: OpNames) -> tuple[bool, bool, str]:
    """Public ops, then private ones, then torch's test ops."""
    return names.is_test_op, op.startswith(("_", "torch.")), op.lower()


def _names(index: NameIndex, by_op: dict[str, OpNames], safeties: _Safeties) -> dict[str, object]:
    overload: _Numbering[str] = _Numbering()
    ops = [
        {
            "name": op,
            "isTest": names.is_test_op,
            "safeties": safeties.by_target([op]),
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
        "search": _search(index, list(by_op), safeties),
        "overloads": overload.values,
        "overloadsBySupport": {
            kind: [name for name, its in index.support.items() if its == kind] for kind in SUPPORT
        },
        "support": SUPPORT,
        "indexedTorch": index.torch,
    }


def _search(index: NameIndex, ops: list[str], safeties: _Safeties) -> dict[str, object]:
    """The rules and the table of `lookup`'s search, for `assets/names.js` to apply."""
    search = NameSearch(index, sorted({*index.ops, *ops}))
    meaning: _Numbering[Meaning] = _Numbering()
    table = {key: meaning(find()) for key, find in search.table.items()}
    op_numbers = {op: number for number, op in enumerate(ops)}

    def numbers(names: Iterable[str], known: dict[str, int]) -> list[int]:
        return sorted(known[name] for name in names if name in known)

    def for_javascript(result: str) -> str:
        return result.replace("\\", "$")

    return {
        "codeToName": [(p.pattern, for_javascript(result)) for p, result in name_keys.CODE_TO_NAME],
        "nameToKey": [(p.pattern, for_javascript(result)) for p, result in name_keys.NAME_TO_KEY],
        "variants": [(when, p, for_javascript(result)) for when, p, result in name_keys.VARIANTS],
        "message": name_keys.MESSAGE,
        "qualifiedOp": name_keys.QUALIFIED_OP,
        "namesInMessage": name_keys.NAMES_IN_MESSAGE,
        "maxNamesInMessage": name_keys.MAX_NAMES_IN_MESSAGE,
        "table": table,
        "meanings": [
            (
                each.name,
                numbers(each.ops, op_numbers),
                each.overloads,
                each.is_indirect,
                not each.ops,
                safeties.of_module(each),
            )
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
    return {
        "targets": targets,
        "rows": row.values,
        "cells": cell.values,
        "verdicts": [
            (status, {code: glossary.about_reason(status, code) for code in reason.split()})
            for status, reason in verdict.values
        ],
        "changes": _changes(verdict.values, seen.values()),
    }


def _target(table: Table, target: Target) -> dict[str, object]:
    rows, totals = table.rows[target], table.totals[target]
    is_whole = sum(map(len, rows.values())) == sum(counts.total() for counts in totals.values())
    verdicts = {
        Key(op, cell.check): Verdict(cell.status) for op, row in rows.items() for cell in row
    }
    recorded = set().union(*table.grids[target].values())
    return {
        **vars(target),
        "lacks": [check for check in DEFAULT_CHECKS if check not in recorded],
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


def _findings(table: Table) -> Iterator[dict[str, object]]:
    """In the order of `findings --rank`."""
    shown = ("id", "title", "ordinary", "what", "when", "workaround", "errors", "upstream")
    for harm, group in root_causes.ranked(table.known.findings.values(), table.affected).items():
        for finding in group:
            yield {
                **{field: getattr(finding, field) for field in (*shown, "overloads", "source")},
                "harm": harm,
                "isSilent": finding.is_silent,
                "script": table.known.script(finding),
                "scriptOp": finding.repro_op,
                "opCount": root_causes.count_ops(finding, table.affected),
                **_where(finding, table.affected.get(finding.id), list(table.rows)),
            }


def _where(
    finding: Finding, where: AffectedTargets | None, targets: list[Target]
) -> dict[str, object]:
    """`presence` and `seenIn` have an entry for each target."""
    seen: _Numbering[str] = _Numbering()
    seen_in = [seen(status_text(where and where.on(target))) for target in targets]
    results = where.results if where else {}
    # An op's variants, such as `linalg.det.extended`, call the same function.
    prefix = f"{finding.repro_op}." if finding.repro_op else ""
    failing = {
        target.torch
        for target, keys in results.items()
        if not target.rules and any(f"{key.op}.".startswith(prefix) for key in keys)
    }
    return {
        "presence": [where.presence[t] if where else Presence.NOT_RECORDED for t in targets],
        "seen": seen.values,
        "seenIn": seen_in,
        "scriptReleases": sorted(failing),
    }
