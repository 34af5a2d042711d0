"""Statuses, and the result of one op under one check."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import msgspec

from vmap_conformance.results.check_names import DEFAULT_CHECKS, in_order

Count = Annotated[int, msgspec.Meta(ge=0)]


class Status(StrEnum):
    """Worst first."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    ACCEPTS = "accepts"
    ERROR = "error"
    UNSUPPORTED = "unsupported"
    FALLBACK = "fallback"
    PASS = "pass"
    UNTESTED = "untested"

    @property
    def severity(self) -> int:
        return _SEVERITY[self]

    @property
    def is_fault(self) -> bool:
        return self.severity >= Status.ERROR.severity

    @property
    def works(self) -> bool:
        """Whether the result is right, if perhaps slow."""
        return self in (Status.PASS, Status.FALLBACK)

    def __repr__(self) -> str:
        return repr(self.value)


_SEVERITY = {status: rank for rank, status in enumerate(reversed(Status))}


class Verdict(NamedTuple):
    """The part of a result that an expect file holds."""

    status: Status
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.status} {self.reason}".strip()

    def same_as(self, other: "Verdict | None") -> bool:
        """Equality that forgives the order and letter case of the reason's codes."""
        return (
            other is not None
            and self.status is other.status
            and set(self.reason.lower().split()) == set(other.reason.lower().split())
        )


class Key(NamedTuple):
    op: str
    check: str


Verdicts = dict[Key, Verdict]
Grid = dict[str, dict[str, Verdict]]  # the same by op, then by check


def flattened(grid: Grid) -> Verdicts:
    return {Key(op, check): verdict for op, row in grid.items() for check, verdict in row.items()}


def by_op(verdicts: Verdicts) -> Grid:
    grid: Grid = {}
    for (op, check), verdict in verdicts.items():
        grid.setdefault(op, {})[check] = verdict
    return grid


def shared_checks(keys: Collection[Key]) -> list[str]:
    """The checks under which every one of these ops has a result."""
    ops, counts = {key.op for key in keys}, Counter(key.check for key in keys)
    return in_order(check for check, count in counts.items() if count == len(ops))


def has_default_checks(keys: Collection[Key]) -> bool:
    """Whether every one of these ops has a result under every default check."""
    return {*shared_checks(keys)} >= {*DEFAULT_CHECKS}


def is_op_name(name: object) -> bool:
    """Whether it can stand in an expect file and after `--ops`."""
    is_one_word = isinstance(name, str) and name.isprintable() and name.split() == [name]
    return is_one_word and "," not in str(name)


@dataclass(frozen=True)
class Result:
    """One line of a run log, and the schema by which msgspec reads it."""

    op: str
    check: str
    dtype: str
    status: Status
    reason: str = ""  # stable codes, sorted and separated by spaces
    cases: Count = 0  # comparisons made
    trivial: Count = 0  # those of them that compared only empty or constant data
    same_lanes: Count = 0  # those of them whose lanes could not be made to differ
    left_out: Count = 0  # samples over the size limit
    case: str = ""  # the first case that earned the status
    detail: str = ""  # what happened in that case
    seconds: float = 0.0
    sample: str = ""  # the key of that case's sample, by which it can be pinned
    # By code, the cases in which a difference was excused or an oracle was missing.
    excused: dict[str, Count] = field(default_factory=dict)

    @property
    def key(self) -> Key:
        return Key(self.op, self.check)

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.status, self.reason)

    def to_json(self) -> dict[str, Any]:
        """In builtin types, which JSON and xdist can both carry."""
        return msgspec.to_builtins(self)
