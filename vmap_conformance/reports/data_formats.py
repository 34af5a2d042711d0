"""The status table as CSV and as JSON, a record for each result."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import repeat

from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.reports.table import Cell, Row, Table, has_a_fault

_CELL_FIELDS = (*Cell._fields, "findings", "when")


def _records(table: Table, write: Callable[[str, str], str], separator: str) -> Iterator[str]:
    """Each result as its fields, which `write` formats given their name and text."""
    write = cache(write)

    @cache
    def endings(row: Row, causes: tuple[tuple[Finding, ...], ...]) -> list[str]:
        return [
            separator.join(map(write, _CELL_FIELDS, (*cell, *_ids_and_conditions(its))))
            for cell, its in zip(row, causes or repeat(()))
        ]

    for target, rows in table.rows.items():
        for op, row in rows.items():
            start = write("target", str(target)) + separator + write("op", op) + separator
            causes = tuple(table.causes(target, op, c) for c in row) if has_a_fault(row) else ()
            yield from [start + ending for ending in endings(row, causes)]


def _ids_and_conditions(causes: Sequence[Finding]) -> tuple[str, str]:
    return " ".join(f.id for f in causes), " Or: ".join(f.when for f in causes)


def as_json(table: Table) -> str:
    members = _records(table, lambda name, text: f'"{name}": {json.dumps(text)}', ", ")
    results = ", ".join(f"{{{record}}}" for record in members)
    totals = json.dumps({str(target): counts for target, counts in table.totals.items()})
    partial = json.dumps([str(target) for target in table.partial])
    return f'{{"totals": {totals}, "partial": {partial}, "results": [{results}]}}\n'


def as_csv(table: Table) -> str:
    def write(name: str, text: str) -> str:
        # A spreadsheet would run these as formulas.
        inert = f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
        out = io.StringIO()
        csv.writer(out).writerow([inert] if inert else [])
        return out.getvalue().removesuffix("\r\n")

    head = ",".join(["target", "op", *_CELL_FIELDS])
    return "\n".join([head, *_records(table, write, ","), ""])
