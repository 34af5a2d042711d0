"""Which targets have a finding, as the expect files tell."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.results.result import Grid, Key
from vmap_conformance.results.target import DEFAULT_DTYPE, Target
from vmap_conformance.text import listed


class Presence(StrEnum):
    PRESENT = "present"
    PARTLY = "partly"  # the rules repair some of its results
    ABSENT = "absent"
    NOT_RECORDED = "not recorded"  # none of its ops was run under its checks


_STOCK_WORDS = {
    Presence.PRESENT: "in {}",
    Presence.ABSENT: "not in {}",
    Presence.NOT_RECORDED: "not checked in {}",
}
_RULES_WORDS = {
    Presence.PRESENT: "batch_rules does not repair it",
    Presence.PARTLY: "batch_rules repairs some of it",
    Presence.ABSENT: "batch_rules repairs it",
    Presence.NOT_RECORDED: "not checked with batch_rules",
}


@dataclass(frozen=True)
class AffectedTargets:
    """Which releases have one finding, with and without batch_rules, on one device and dtype."""

    presence: dict[Target, Presence]
    results: dict[Target, list[Key]]  # the faults that it explains

    @property
    def ops(self) -> list[str]:
        return sorted({key.op for keys in self.results.values() for key in keys})

    @property
    def releases(self) -> str:
        """Such as `in 2.13 and 2.14; not in 2.15`."""
        stock = {t: presence for t, presence in self.presence.items() if not t.rules}
        groups = {p: [t.torch for t in stock if stock[t] is p] for p in _STOCK_WORDS}
        text = "; ".join(_STOCK_WORDS[p].format(listed(rs)) for p, rs in groups.items() if rs)
        dtype = next(iter(self.presence)).dtype
        return text if dtype == DEFAULT_DTYPE else f"{text}, for {dtype}"

    @property
    def with_rules(self) -> Presence:
        """Whether batch_rules repairs it, on the earliest release that has it."""
        for target, presence in self.presence.items():
            if target.rules and (self.results[target] or self.results.get(target.stock)):
                return presence
        return Presence.NOT_RECORDED

    @property
    def rules(self) -> str:
        """Such as `batch_rules repairs it`."""
        return _RULES_WORDS[self.with_rules]


def affected_targets(
    known: KnownIssues, grids: Mapping[Target, Grid], ops: Iterable[str] | None = None
) -> dict[str, AffectedTargets]:
    """By finding id, for each finding that explains a recorded fault of these ops.

    Each is described for float64 on CPU if it occurs there, or else where it first occurs.
    """
    chosen = None if ops is None else set(ops)
    results: dict[str, dict[Target, list[Key]]] = defaultdict(lambda: defaultdict(list))
    for target, grid in grids.items():
        its_ops = grid if chosen is None else sorted(chosen & grid.keys())
        for op in its_ops:
            for check, verdict in grid[op].items():
                for finding in known.behind(op, check, verdict, target.dtype):
                    results[finding.id][target].append(Key(op, check))
    return {id: _of_finding(results[id], grids) for id in known.findings if id in results}


def _of_finding(
    results: Mapping[Target, list[Key]], grids: Mapping[Target, Grid]
) -> AffectedTargets:
    def family(target: Target) -> tuple[bool, str, str]:
        return target.stock != Target(target.torch), target.device, target.dtype

    first = min(map(family, results))
    targets = sorted((t for t in grids if family(t) == first), key=lambda t: (t.release, t.rules))
    own = {target: results.get(target, []) for target in targets}
    keys = {key for each in own.values() for key in each}

    def presence(target: Target) -> Presence:
        grid = grids[target]
        if own[target]:
            is_fewer = target.rules and set(own[target]) < set(own.get(target.stock, ()))
            return Presence.PARTLY if is_fewer else Presence.PRESENT
        is_recorded = any(check in grid.get(op, ()) for op, check in keys)
        return Presence.ABSENT if is_recorded else Presence.NOT_RECORDED

    return AffectedTargets({target: presence(target) for target in targets}, own)
