"""Which targets have a finding, as the expect files tell."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.results.result import Grid, Key, Status
from vmap_conformance.results.target import DEFAULT_DTYPE, DTYPES, Target
from vmap_conformance.text import listed


class Presence(StrEnum):
    PRESENT = "present"
    PARTLY = "partly"  # the rules repair some of its results
    ABSENT = "absent"
    NOT_RECORDED = "not recorded"  # none of its ops was compared under its checks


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
    """Which targets have one finding."""

    presence: dict[Target, Presence]  # for every target, oldest release first
    results: dict[Target, list[Key]]  # the faults that it explains
    # A stock target that has it. `releases` is about its device and dtype, `rules` about itself.
    setting: Target

    def on(self, target: Target) -> "AffectedTargets":
        """Described for the reader's own target, if that has the finding."""
        return replace(self, setting=target.stock) if self.results.get(target) else self

    @property
    def ops(self) -> list[str]:
        return sorted({key.op for keys in self.results.values() for key in keys})

    @property
    def by_release(self) -> str:
        """Such as `in 2.13 and 2.14; not in 2.15`."""
        alike = [t for t in self.presence if t == replace(self.setting, torch=t.torch)]
        groups = {p: [t.torch for t in alike if self.presence[t] is p] for p in _STOCK_WORDS}
        return "; ".join(_STOCK_WORDS[p].format(listed(rs)) for p, rs in groups.items() if rs)

    @property
    def releases(self) -> str:
        """As `by_release`, with the dtype and the device unless they are float64 and the CPU."""
        setting = self.setting
        if setting == Target(setting.torch):
            return self.by_release
        device = f" on {setting.device}" * (setting.device != "cpu")
        having = self._dtypes_having(rules=False)
        dtypes = [setting.dtype] if DEFAULT_DTYPE in having else having
        return f"{self.by_release}, for {listed(dtypes or [setting.dtype])}{device}"

    def _dtypes_having(self, rules: bool) -> list[str]:
        """In the release and on the device of the setting."""
        alike = (t for t in self.results if t == replace(self.setting, dtype=t.dtype, rules=rules))
        return sorted((t.dtype for t in alike if self.results[t]), key=dtype_rank)

    @property
    def with_rules(self) -> Presence:
        return self.presence.get(replace(self.setting, rules=True), Presence.NOT_RECORDED)

    @property
    def rules(self) -> str:
        """Such as `batch_rules repairs it`."""
        left = self._dtypes_having(rules=True) if self.with_rules is Presence.ABSENT else []
        return _RULES_WORDS[self.with_rules] + f", but not all of it in {listed(left)}" * bool(left)


def dtype_rank(dtype: str) -> int:
    return DTYPES.index(dtype) if dtype in DTYPES else len(DTYPES)


def affected_targets(
    known: KnownIssues, grids: Mapping[Target, Grid], ops: Iterable[str] | None = None
) -> dict[str, AffectedTargets]:
    """By finding id, for each finding that explains a recorded fault of these ops.

    Each is described for float64 on CPU if it occurs there, or else for another dtype that has it.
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
    own = {t: results.get(t, []) for t in sorted(grids, key=lambda t: (t.release, t.rules))}
    keys = {key for each in own.values() for key in each}

    def presence(target: Target) -> Presence:
        if own[target]:
            is_fewer = target.rules and set(own[target]) < set(own.get(target.stock, ()))
            return Presence.PARTLY if is_fewer else Presence.PRESENT
        verdicts = (grids[target].get(op, {}).get(check) for op, check in keys)
        was_compared = any(each and each.status is not Status.UNTESTED for each in verdicts)
        return Presence.ABSENT if was_compared else Presence.NOT_RECORDED

    def preference(target: Target) -> tuple[object, ...]:
        lacks_rules = replace(target, rules=True) not in grids
        return target.device != "cpu", dtype_rank(target.dtype), lacks_rules, target.release

    setting = min(results, key=preference).stock
    return AffectedTargets({target: presence(target) for target in own}, own, setting)
