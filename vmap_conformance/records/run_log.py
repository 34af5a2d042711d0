"""The run log: JSON Lines, a header and then one line per result."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vmap_conformance.errors import UsageError
from vmap_conformance.records.check_names import FIRST_CHECKS
from vmap_conformance.records.result import Key, Result, Verdicts
from vmap_conformance.records.target import Target

FORMAT = 1
MAX_BYTES = 256 * 2**20
DEFAULT_BACKEND = "aot_eager"


@dataclass(frozen=True)
class Header:
    target: Target
    seed: int = 0
    api: str = "torch.func"
    thorough: bool = False
    own_ops: bool = False
    total_ops: int = 0  # in the whole list, selected or not
    shard: str | None = None
    compile_backend: str = DEFAULT_BACKEND

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Header":
        if fields["format"] != FORMAT:
            raise ValueError(
                f"format {fields['format']} is unknown to this vmap-conformance, which reads "
                f"format {FORMAT}; a newer format needs a newer version"
            )
        target = Target(**fields["target"])
        if Target.parse(str(target)) != target:
            raise ValueError(f"{str(target)!r} is no target")
        if fields.get("shard") is not None:
            parse_shard(fields["shard"])
        known = {k: v for k, v in fields.items() if k in cls.__annotations__}
        return cls(**{**known, "target": target})


@dataclass(frozen=True)
class Run:
    header: Header
    results: dict[Key, Result]

    @property
    def verdicts(self) -> Verdicts:
        return {key: result.verdict for key, result in self.results.items()}

    @property
    def existing_ops(self) -> set[str] | None:
        """Every op of the list, if the run was complete enough to tell."""
        ops = {key.op for key in self.results}
        is_whole = all((op, check) in self.results for op in ops for check in FIRST_CHECKS)
        return ops if is_whole and len(ops) == self.header.total_ops else None


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = str(text).partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 1000):
        raise UsageError(f"a shard is I/N with 1 <= I <= N <= 1000, such as 2/4; got {text!r}")
    return int(index), int(count)


def start(path: Path, header: Header) -> None:
    _write(path, "w", header.to_json())


def append(path: Path, result: Result) -> None:
    _write(path, "a", result.to_json())


def _write(path: Path, mode: str, record: dict[str, Any]) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def read(path: Path) -> Run:
    """Reads a log. A last line that was cut short, as by a kill, is passed over."""
    lines = _read_bytes(path).split(b"\n")
    header, results = None, {}
    for number, line in enumerate(lines, start=1):
        if not line.strip() or (number == len(lines) and not _is_json(line)):
            continue
        try:
            if header is None:
                header = Header.from_json(json.loads(line))
            else:
                result = Result.from_json(json.loads(line))
                results[result.key] = result
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = f"no {error} field" if isinstance(error, KeyError) else error
            raise UsageError(f"{path}:{number}: not a line of a run log: {cause}") from None
    if header is None:
        raise UsageError(f"{path}:1: not a run log: it has no header")
    return Run(header, results)


def reopen(path: Path) -> Run | None:
    """Reads a log and readies it for appending. None if not even its header was written."""
    data = _read_bytes(path) if path.exists() else b""
    if b"\n" not in data and b'{"format"'.startswith(data[:9]):
        return None
    run = read(path)
    whole, _, tail = data.rpartition(b"\n")
    if tail:
        with path.open("r+b") as file:
            file.seek(len(data) if _is_json(tail) else len(whole))
            file.truncate()
            file.write(b"\n")
    return run


def merge(paths: Sequence[Path]) -> Run:
    """The logs of one sweep, or of all its shards, as one run."""
    runs = [read(path) for path in paths]
    first = runs[0].header
    results: dict[Key, Result] = {}
    for path, run in zip(paths, runs):
        if run.header.target != first.target or run.header.own_ops != first.own_ops:
            raise UsageError(
                f"mixed targets or lists of ops: {paths[0]} is of {first.target}, "
                f"{path} of {run.header.target}"
            )
        for key, result in run.results.items():
            if not results.setdefault(key, result).verdict.same_as(result.verdict):
                raise UsageError(f"{path} disagrees with an earlier log on {key.op} {key.check}")
    _require_all_shards({parse_shard(r.header.shard) for r in runs if r.header.shard})
    return Run(replace(first, shard=None), results)


def _require_all_shards(shards: set[tuple[int, int]]) -> None:
    counts = sorted({count for _, count in shards})
    if len(counts) > 1:
        raise UsageError(f"the logs are shards of different splits: into {counts}")
    missing = [f"{i}/{n}" for n in counts for i in range(1, n + 1) if (i, n) not in shards]
    if missing:
        raise UsageError(f"missing shards: {', '.join(missing)}")


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
