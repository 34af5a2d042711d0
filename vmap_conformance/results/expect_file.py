"""Reads and renders one expect file. The format is described in docs/sweep.md."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.results.check_names import compiles, in_order, require_check
from vmap_conformance.results.result import (
    Grid,
    Key,
    Status,
    Verdict,
    Verdicts,
    flattened,
)
from vmap_conformance.results.stanzas import Line, read_text, split_lines

FORMAT = 3
_BANNER = "# Written by `vmap-conformance update`. Notes and links belong in notes.txt."
# The lines that may follow `format`, by the field of ExpectFile that each sets.
_FLAGS = {"ops own": "own_ops", "partial": "is_partial", "overlay": "is_overlay"}
_BACKEND = "compile-backend"
_END = "end"
_STATUSES = {status.value: status for status in Status}


@dataclass
class ExpectFile:
    grid: Grid = field(default_factory=dict)
    own_ops: bool = False  # a library's list, so that a sweep of torch's never prunes it
    is_partial: bool = False  # a missing op was not run, but may well exist
    # Formats 1 and 2 do not record the next two, which are then None.
    is_overlay: bool | None = False  # it holds only what differs from the file without the rules
    compile_backend: str | None = None

    @property
    def verdicts(self) -> Verdicts:
        return flattened(self.grid)

    @property
    def has_compiled_results(self) -> bool:
        return any(compiles(check) for row in self.grid.values() for check in row)


def read(path: Path) -> ExpectFile:
    return parse(path, read_text(path))


def parse(path: Path, text: str) -> ExpectFile:
    """`path` is for error messages."""
    lines = list(split_lines(path, text))
    format_line = _format_line(path, lines)
    file = ExpectFile()
    if _version(format_line) < 3:  # these have no end mark, and are taken to be whole
        lines.append(lines[-1]._replace(text=_END))
        file.is_overlay = None
    _require_end_mark(lines)
    for line in lines[:-1]:
        if line.heading is not None:
            _add_entry(file.grid.setdefault(line.heading, {}), line)
        elif line is not format_line:
            _set_field(file, line)
    return file


def _format_line(path: Path, lines: Sequence[Line]) -> Line:
    found = [line for line in lines if line.text.lower().startswith("format ")]
    if not found or found[0].heading is not None:
        raise UsageError(f"{path}:1: not an expect file: no `format` line before the first [op]")
    if len(found) > 1:
        raise found[1].error("a second `format` line; expect files cannot be joined")
    return found[0]


def _version(line: Line) -> int:
    version = line.text.partition(" ")[2]
    if version not in map(str, range(1, FORMAT + 1)):
        raise line.error(
            f"format {version[:20]} is unknown to this vmap-conformance, which reads formats "
            f"up to {FORMAT}; a newer format needs a newer version"
        )
    return int(version)


def _require_end_mark(lines: Sequence[Line]) -> None:
    marks = [line for line in lines if line.text.lower() == _END]
    if not marks:
        raise lines[-1].error(
            f"the file is cut off here: its last line must be `{_END}`. "
            "Restore it, or delete it and record it again with `update`"
        )
    if marks[0] is not lines[-1]:
        raise marks[0].error(f"`{_END}` must be the last line, and needs format 3")


def _set_field(file: ExpectFile, line: Line) -> None:
    word, *values = line.text.split()
    if flag := _FLAGS.get(line.text.lower()):
        setattr(file, flag, True)
    elif word.lower() == _BACKEND and len(values) == 1 and file.compile_backend is None:
        file.compile_backend = values[0]
    else:
        choices = ", ".join(f"`{text}`" for text in (*_FLAGS, f"{_BACKEND} NAME"))
        raise line.error(f"expected an [op], or once each {choices}; found {line.text[:60]!r}")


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


def render(file: ExpectFile) -> str:
    lines = [_BANNER, f"format {FORMAT}"]
    lines += [text for text, flag in _FLAGS.items() if getattr(file, flag)]
    lines += [f"{_BACKEND} {file.compile_backend}"] if file.compile_backend else []
    for op, row in sorted(file.grid.items()):
        checks = defaultdict(list)
        for check in in_order(row):
            checks[row[check]].append(check)
        lines += ["", f"[{op}]"]
        for verdict in sorted(checks, key=lambda v: (-v.status.severity, v.reason)):
            lines.append(f"{verdict}: {' '.join(checks[verdict])}")
    return "\n".join([*lines, "", _END, ""])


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
