"""The root causes of torch's faults, and which of them explain a given result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from vmap_conformance.results.result import Status, Verdict
from vmap_conformance.results.target import DEFAULT_DTYPE

# The kinds of finding, worst first, each with its heading in the manual.
KINDS = {
    "memory": "Memory errors",
    "values": "Wrong values under vmap",
    "derivative": "Wrong derivatives",
    "shape": "Wrong shapes and dtypes",
    "accepts": "Invalid calls accepted",
    "error": "Errors where the loop works",
    "test-op": "In torch's own test ops",
}


class Match(NamedTuple):
    """A set of faulty results. Where `statuses`, `reasons` or `dtypes` is empty, any will do."""

    ops: tuple[str, ...]  # names and globs
    checks: frozenset[str]
    statuses: frozenset[Status] = frozenset()
    reasons: frozenset[str] = frozenset()  # a result needs one of these codes
    dtypes: frozenset[str] = frozenset()

    def names(self, op: str) -> bool:
        return any(fnmatchcase(op, name) if "*" in name else op == name for name in self.ops)

    def admits(self, check: str, verdict: Verdict, dtype: str) -> bool:
        return (
            verdict.status.is_fault
            and check in self.checks
            and (not self.statuses or verdict.status in self.statuses)
            and (not self.reasons or not self.reasons.isdisjoint(verdict.reason.lower().split()))
            and (not self.dtypes or dtype in self.dtypes)
        )


@dataclass(frozen=True, eq=False)
class Finding:
    """One root cause. Its texts are single lines, in which backticks mark code."""

    id: str
    title: str
    kind: str  # a key of KINDS
    ordinary: bool  # whether ordinary calls can meet it, or only corner cases
    what: str
    when: str
    workaround: str
    repro: str  # a script whose last line states what torch promises, and fails
    matches: tuple[Match, ...]
    errors: tuple[str, ...] = ()  # parts of the messages that it raises
    upstream: tuple[str, ...] = ()  # addresses of reports

    @property
    def reach(self) -> str:
        return "ordinary calls" if self.ordinary else "corner case"

    @property
    def advice(self) -> str:
        return f"{self.title} [{self.id}]. When: {self.when} Workaround: {self.workaround}"

    def raises(self, message: str) -> bool:
        return any(part.lower() in message.lower() for part in self.errors)


class Findings:
    def __init__(self, preamble: str, findings: Sequence[Finding]) -> None:
        self.preamble = preamble  # the imports and helpers that repros share
        self.by_id = {finding.id: finding for finding in findings}
        self._matches_of = cache(self._find_matches)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.by_id.values())

    def _find_matches(self, op: str) -> list[tuple[Finding, Match]]:
        found = [(f, match) for f in self for match in f.matches if match.names(op)]
        return sorted(found, key=lambda pair: not pair[0].ordinary)

    def concern(self, op: str) -> bool:
        return bool(self._matches_of(op))

    def behind(
        self, op: str, check: str, verdict: Verdict, dtype: str = DEFAULT_DTYPE
    ) -> tuple[Finding, ...]:
        """The causes of a result, ordinary ones first. Only a fault has any."""
        if not verdict.status.is_fault:
            return ()
        found = (f for f, match in self._matches_of(op) if match.admits(check, verdict, dtype))
        return tuple(dict.fromkeys(found))

    def script(self, finding: Finding) -> str:
        """Its repro as a whole program."""
        return f"{self.preamble}\n\n{finding.repro}"
