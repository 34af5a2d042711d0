"""Reads and renders one expect file. The format is described in docs/expect-files.md."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.results.check_names import in_order, require_check
from vmap_conformance.results.result import (
    Grid,
    Key,
    Status,
    Verdict,
    Verdicts,
    flattened,
)
from vmap_conformance.results.stanzas import Line, read_lines

FORMAT = 2
_WHOLE_FORMAT = 1  # format 2 adds only the line `partial`, so a whole file needs no newer reader
_BANNER = "# Written by `vmap-conformance update`. Notes and links belong in notes.txt."
_OWN_OPS = "ops own"
_PARTIAL = "partial"
_STATUSES = {status.value: status for status in Status}


@dataclass
class ExpectFile:
    grid: Grid = field(default_factory=dict)
    own_ops: bool = False  # a library's list, so that a sweep of torch's never prunes it
    is_partial: bool = False  # a missing op was not run, but may well exist

    @property
    def verdicts(self) -> Verdicts:
        return flattened(self.grid)


def read(path: Path) -> ExpectFile:
    file = ExpectFile()
    has_format = False
    for line in read_lines(path):
        if line.heading is None and line.text.lower() == _OWN_OPS:
            file.own_ops = True
        elif line.heading is None and line.text.lower() == _PARTIAL:
            file.is_partial = True
        elif line.heading is None:
            _require_known_format(line)
            has_format = True
        elif line.text.lower().startswith("format "):
            raise line.error("a second `format` line; expect files cannot be joined")
        elif has_format:
            _add_entry(file.grid.setdefault(line.heading, {}), line)
    if not has_format:
        raise Line(path, 1, None, "").error("not an expect file: no `format` line")
    return file


def _require_known_format(line: Line) -> None:
    word, _, version = line.text.lower().partition(" ")
    if word != "format" or not version.isdecimal():
        raise line.error(f"expected `format {_WHOLE_FORMAT}` or an [op], found {line.text[:60]!r}")
    if version not in (str(_WHOLE_FORMAT), str(FORMAT)):
        raise line.error(
            f"format {version[:20]} is unknown to this vmap-conformance, which reads formats "
            f"up to {FORMAT}; a newer format needs a newer version"
        )


def _add_entry(row: dict[str, Verdict], line: Line) -> None:
    try:
        verdict, checks = _parse_entry(line.text)
    except UsageError as cause:
        raise line.error(cause) from None
    for check in checks:
        if check in row:
            raise line.error(f"duplicate entry for {check} under [{line.heading}]")
        row[check] = verdict


@lru_cache(maxsize=4096)  # most lines recur under many ops
def _parse_entry(text: str) -> tuple[Verdict, Sequence[str]]:
    head, colon, tail = text.rpartition(":")
    checks = tail.lower().split()
    if not (colon and head.split() and checks):
        raise UsageError(f"expected `status [reason]: checks`, found {text[:60]!r}")
    status, *codes = head.split()
    if status.lower() not in _STATUSES:
        raise unknown("status", status[:60], _STATUSES)
    for check in checks:
        require_check(check)
    # Only an overload, such as aten::add.Tensor, has capitals of its own.
    codes = [code if "." in code else code.lower() for code in codes]
    return Verdict(_STATUSES[status.lower()], " ".join(sorted(codes))), checks


def render(verdicts: Verdicts, own_ops: bool = False, is_partial: bool = False) -> str:
    stanzas: dict[str, dict[Verdict, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (op, check), verdict in verdicts.items():
        stanzas[op][verdict].append(check)
    lines = [_BANNER, f"format {FORMAT if is_partial else _WHOLE_FORMAT}"]
    lines += [_OWN_OPS] * own_ops + [_PARTIAL] * is_partial
    for op in sorted(stanzas):
        lines += ["", f"[{op}]"]
        for verdict in sorted(stanzas[op], key=lambda v: (-v.status.severity, v.reason)):
            checks = in_order(stanzas[op][verdict])
            lines.append(f"{verdict}: {' '.join(checks)}")
    return "\n".join(lines) + "\n"


def respelled(verdicts: Verdicts, ops: Iterable[str]) -> Verdicts:
    """`verdicts` with each op spelled as in `ops`, where only the letter case differs.

    Names that differ only in case, such as `t` and `T`, are taken as written.
    """
    spellings = defaultdict(set)
    for op in ops:
        spellings[op.lower()].add(op)
    written = {key.op for key in verdicts}

    def spell(op: str) -> str:
        known = spellings.get(op.lower(), set())
        is_clear = len(op) > 1 and len(known) == 1 and not known & written
        return next(iter(known)) if is_clear else op

    return {Key(spell(op), check): verdict for (op, check), verdict in verdicts.items()}
