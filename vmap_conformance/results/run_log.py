"""The run log: JSON Lines, a header and then one line per result."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import msgspec

from vmap_conformance.errors import UsageError
from vmap_conformance.results.check_names import require_check
from vmap_conformance.results.result import Key, Result, Verdicts, has_default_checks, is_op_name
from vmap_conformance.results.run_header import (
    CONDITIONS,
    FORMAT_OF_SEVERAL_TARGETS,
    SELECTION,
    Header,
    parse_shard,
)
from vmap_conformance.results.stanzas import read_text

MAX_BYTES = 256 * 2**20
_START = '{"format": '

Row = Sequence[Result]  # of one op under one check, for each target of a log


@dataclass(frozen=True)
class Run:
    header: Header
    results: dict[Key, Result]

    @property
    def verdicts(self) -> Verdicts:
        return {key: result.verdict for key, result in self.results.items()}

    @property
    def is_cut_short(self) -> bool:
        """False also for format 1, which cannot tell."""
        return len(self.results) < (self.header.planned or 0)

    @property
    def has_every_op(self) -> bool:
        return 0 < len({key.op for key in self.results}) == self.header.total_ops

    @property
    def is_full_sweep(self) -> bool:
        """Whether it ran every op under every default check. Only such a run finds ops removed."""
        return self.has_every_op and has_default_checks(self.results)


def as_lines(headers: Sequence[Header], rows: Iterable[Row], with_headers: bool = False) -> str:
    is_shared = len(headers) > 1
    version = FORMAT_OF_SEVERAL_TARGETS if is_shared else None
    lines = [
        {"format": None} | msgspec.to_builtins(header) | {"format": version or header.format}
        for header in (headers if with_headers else ())
    ]
    lines += (
        ({"target": str(header.target)} if is_shared else {}) | result.to_json()
        for row in rows
        for header, result in zip(headers, row, strict=True)
    )
    return "".join(json.dumps(line) + "\n" for line in lines)


def seems_a_log(text: str) -> bool:
    """Tells a run log from an expect file."""
    return text.lstrip().startswith("{")


def read(path: Path) -> Run:
    return only_run(path, read_all(path))


def read_all(path: Path) -> list[Run]:
    """A run for each target in the log."""
    return parse(path, read_text(path, MAX_BYTES))


def only_run(path: Path, runs: Sequence[Run]) -> Run:
    if len(runs) > 1:
        raise UsageError(f"{path} holds {len(runs)} targets, and only one can be used here")
    return runs[0]


def read_if_begun(path: Path) -> list[Run]:
    """Empty if there is no file, or not even its header was written. Any other file is refused."""
    text = read_text(path, MAX_BYTES) if path.is_file() else ""
    has_no_header = "\n" not in text and _START.startswith(text[: len(_START)])
    return [] if has_no_header and not _is_json(text) else parse(path, text)


def parse(path: Path, text: str) -> list[Run]:
    """A last line that was cut short, as by a kill, is ignored."""
    lines = text.split("\n")
    runs: dict[str | None, Run] = {}  # by the `target` field of their results
    for number, line in enumerate(lines, start=1):
        if not line.strip() or (number == len(lines) and not _is_json(line)):
            continue
        try:
            fields = msgspec.convert(json.loads(line), dict[str, Any])
            if "format" in fields or not runs:
                _add_run(runs, _header(fields))
            else:
                _add_result(runs, fields)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            cause = error if _is_json(line) else "it is not JSON"
            raise UsageError(f"{path}:{number}: not a line of a run log: {cause}") from None
    if not runs:
        raise UsageError(f"{path}:1: not a run log: it has no header")
    return list(runs.values())


def _add_run(runs: dict[str | None, Run], header: Header) -> None:
    name = str(header.target) if header.format == FORMAT_OF_SEVERAL_TARGETS else None
    if runs and (name is None or runs.keys() & {name, None}):
        raise ValueError("it is a second header; give the logs as separate files")
    runs[name] = Run(header, {})


def _header(fields: dict[str, Any]) -> Header:
    # The format comes first, since a newer one may have any fields.
    if "format" not in fields:
        raise ValueError("no 'format' field")
    if fields["format"] not in range(1, FORMAT_OF_SEVERAL_TARGETS + 1):
        raise ValueError(
            f"format {fields['format']!r:.20} is unknown to this vmap-conformance, which reads "
            f"formats up to {FORMAT_OF_SEVERAL_TARGETS}; a newer format needs a newer version"
        )
    header = msgspec.convert(fields, Header)
    if header.planned is None and header.format > 1:
        raise ValueError("no number in the 'planned' field")
    return header


def _add_result(runs: Mapping[str | None, Run], fields: dict[str, Any]) -> None:
    name = None if None in runs else msgspec.convert(fields.get("target"), str)
    if name not in runs:
        raise ValueError(f"no header has the target {name!r:.60}")
    header, results = runs[name].header, runs[name].results
    result = msgspec.convert(fields, Result)
    # These three are copied into expect files, which must stay readable.
    require_check(result.check)
    if not is_op_name(result.op):
        raise ValueError(f"{result.op!r} is no name for an op")
    if not result.reason.isprintable():
        raise ValueError(f"{result.reason!r} is no reason")
    earlier = results.get(result.key, result)
    if header.planned is not None and not earlier.verdict.same_as(result.verdict):
        raise ValueError(f"an earlier line has another result for {result.op} {result.check}")
    if not header.selects(result.key):
        raise ValueError(f"this run did not select {result.op} under {result.check}")
    results[result.key] = result


def merge(paths: Iterable[Path], partial: bool = False) -> Run:
    """The logs of one sweep, or of all its shards, as one run. `partial` accepts a part of it."""
    return merge_runs({path: read(path) for path in paths}, partial)


def merge_runs(runs: Mapping[Path, Run], partial: bool) -> Run:
    for pair in combinations(runs, 2):
        _require_one_sweep(*pair, *(runs[path].header for path in pair))
    results: dict[Key, Result] = {}
    for path, run in runs.items():
        for key, result in run.results.items():
            if not results.setdefault(key, result).verdict.same_as(result.verdict):
                raise UsageError(f"{path} disagrees with an earlier log on {key.op} {key.check}")
    if not partial and (gaps := "; ".join(_gaps(runs))):
        raise UsageError(f"{gaps}. Finish the run, as with --resume, or give --partial")
    fullest = max((run.header for run in runs.values()), key=lambda header: header.total_ops)
    return Run(replace(fullest, shard=None), results)


def _require_one_sweep(path: Path, other_path: Path, header: Header, other: Header) -> None:
    names = [*CONDITIONS]
    if 0 in (header.planned, other.planned):  # an empty shard does not know its list of ops
        names.remove("own_ops")
    elif header.shard and other.shard:
        names.append("total_ops")
    if header.shard and other.shard:
        names += SELECTION
        if parse_shard(header.shard)[1] != parse_shard(other.shard)[1]:
            raise UsageError(f"{path} and {other_path} are shards of different splits")
    if differences := header.differences(other, names):
        kind = "targets" if header.target != other.target else "runs"
        raise UsageError(f"mixed {kind}: {path} and {other_path} differ in {differences}")
    shared = set(header.selected_ops or ()) & set(other.selected_ops or ())
    if header.shard and other.shard and header.shard != other.shard and shared:
        raise UsageError(
            f"{path} and {other_path} are shards of different lists of ops: both have {min(shared)}"
        )


def _gaps(runs: Mapping[Path, Run]) -> Iterator[str]:
    for path, run in runs.items():
        if run.is_cut_short:
            yield f"{path} is partial: it has {len(run.results)} of {run.header.planned} results"
    shards = {parse_shard(run.header.shard) for run in runs.values() if run.header.shard}
    count = max((count for _, count in shards), default=0)
    if missing := [f"{i}/{count}" for i in range(1, count + 1) if (i, count) not in shards]:
        yield f"missing shards: {', '.join(missing)}"


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
