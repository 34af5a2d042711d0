"""Differences between two sets of verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from vmap_conformance.results.check_names import rank_of
from vmap_conformance.results.result import Key, Status, Verdict, Verdicts, shared_checks


class Kind(StrEnum):
    """In the order of reporting."""

    REGRESSION = "regressions"
    FIX = "fixes"
    OTHER = "other changes"
    NEW = "new"
    REMOVED = "removed"


class Change(NamedTuple):
    key: Key
    before: Verdict | None
    after: Verdict | None

    @property
    def kind(self) -> Kind:
        if self.before is None:
            return Kind.NEW
        if self.after is None:
            return Kind.REMOVED
        before, after = self.before.status, self.after.status
        if after is Status.UNTESTED and before is not after:
            # A fault that is no longer tested has not been fixed.
            return Kind.REGRESSION if before.works else Kind.OTHER
        if before is Status.UNTESTED and not after.is_fault:
            return Kind.OTHER
        if before is after:
            old, new = (set(v.reason.lower().split()) for v in (self.before, self.after))
            return Kind.REGRESSION if after.is_fault and new > old else Kind.OTHER
        return Kind.REGRESSION if after.severity > before.severity else Kind.FIX


def changes_between(before: Verdicts, after: Verdicts) -> list[Change]:
    return in_report_order(
        Change(key, before.get(key), after.get(key))
        for key in before.keys() | after.keys()
        if key not in after or not after[key].same_as(before.get(key))
    )


def checks_covered(verdicts: Verdicts, has_every_op: bool) -> list[str]:
    """The checks under which a missing result means that the op does not exist."""
    return shared_checks(verdicts) if has_every_op else []


def in_report_order(changes: Iterable[Change]) -> list[Change]:
    kinds = list(Kind)
    return sorted(changes, key=lambda c: (kinds.index(c.kind), c.key.op, rank_of(c.key.check)))


class Group(NamedTuple):
    """The checks of one op that changed alike."""

    op: str
    before: Verdict | None
    after: Verdict | None
    checks: list[str]


def grouped(changes: Iterable[Change]) -> Iterator[tuple[Kind, int, list[Group]]]:
    """For each kind of change, in the order given: how many there are, and their groups."""
    for kind, members in groupby(changes, key=lambda change: change.kind):
        checks = defaultdict(list)
        for key, before, after in members:
            checks[key.op, before, after].append(key.check)
        yield kind, sum(map(len, checks.values())), [Group(*k, v) for k, v in checks.items()]
