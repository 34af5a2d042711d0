"""What the expect files say of a few ops, as an answer to "is it safe?"."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import product

from vmap_conformance.knowledge.affected_targets import AffectedTargets, affected_targets
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import KnownIssues
from vmap_conformance.knowledge.pitfalls import PITFALLS, Pitfall
from vmap_conformance.results.check_names import in_order
from vmap_conformance.results.result import Grid, Status, Verdict
from vmap_conformance.results.target import Target

# Only a refusal under these checks makes an op "refused". The others are rarely used.
EVERYDAY_CHECKS = ("vmap", "grad", "vmap_grad")
_COMPARE_NO_VALUES = ("vmap_empty", "vmap_errors")
_ABOUT_UNUSUAL_CALLS = ("vmap_empty", "vmap_errors", "vmap_dtypes", "vmap_values", "vmap_strides")


class Safety(StrEnum):
    """How an op fares with everyday arguments, worst first."""

    WRONG = "can be silently wrong"
    RAISES = "can raise"
    DTYPE = "can give another dtype than a loop"
    REFUSED = "can be refused"
    SAFE = "is safe"
    UNTESTED = "could not be tested"
    NOT_RECORDED = "is not recorded"


@dataclass(frozen=True)
class OpResults:
    """The recorded results of a few ops, on every target."""

    ops: Sequence[str]
    grids: Mapping[Target, Grid]
    known: KnownIssues
    name: str = ""  # what the user calls them

    @cached_property
    def pitfalls(self) -> list[Pitfall]:
        """Of a module. The sweep calls its ops with no state, so the records cannot show these."""
        is_module = self.name.startswith("nn.")
        return [each for each in PITFALLS if is_module and each.is_named(self.name)]

    def pitfalls_with(self, rules: bool) -> list[Pitfall]:
        return [each for each in self.pitfalls if not (rules and each.is_lifted_by_the_rules)]

    @cached_property
    def affected(self) -> dict[str, AffectedTargets]:
        return affected_targets(self.known, self.grids, self.ops)

    def verdicts(self, *targets: Target) -> Iterator[tuple[str, str, Verdict]]:
        for target, op in product(targets, self.ops):
            for check, verdict in self.grids.get(target, {}).get(op, {}).items():
                yield op, check, verdict

    def is_random(self, *targets: Target) -> bool:
        statuses = {v.status for _, check, v in self.verdicts(*targets) if check == "vmap_random"}
        return bool(statuses - {Status.UNTESTED})

    def is_refused(self, *targets: Target) -> bool:
        """Whether plain vmap refuses calls of every one of the ops."""
        statuses = {v.status for _, check, v in self.verdicts(*targets) if check == "vmap"}
        return statuses - {Status.UNTESTED} == {Status.UNSUPPORTED}

    def safety(self, target: Target) -> Safety:
        checks = self.checks_by_safety(target)
        return next((safety for safety in Safety if checks[safety]), Safety.NOT_RECORDED)

    def checks_by_safety(self, *targets: Target) -> dict[Safety, list[str]]:
        """Each check is listed once, under the worst result that any of the ops has in it."""
        found = defaultdict(set)
        for target in targets:
            for op, check, verdict in self.verdicts(target):
                found[check].add(self._safety_of(target, op, check, verdict))
        worst = {check: min(found[check], key=list(Safety).index) for check in in_order(found)}
        return {safety: [check for check in worst if worst[check] is safety] for safety in Safety}

    def _safety_of(self, target: Target, op: str, check: str, verdict: Verdict) -> Safety:
        causes = self.known.behind(op, check, verdict, target.dtype)
        # A fault of unknown cause counts as ordinary, since nothing says that it is rare.
        if verdict.status.is_fault and (not causes or causes[0].ordinary):
            if verdict == Verdict(Status.WRONG, "dtype"):
                return Safety.DTYPE
            is_loud = verdict.status in (Status.ERROR, Status.TIMEOUT)
            return Safety.RAISES if is_loud else Safety.WRONG
        if verdict.status is Status.UNSUPPORTED and check in EVERYDAY_CHECKS:
            return Safety.REFUSED
        if verdict.status in (Status.UNTESTED, Status.UNSUPPORTED) or check in _COMPARE_NO_VALUES:
            return Safety.UNTESTED
        if any(check in each.refused_under for each in self.pitfalls_with(target.rules)):
            return Safety.REFUSED
        # All zeros may be what a fault of the op has left to compare.
        others = self.grids[target][op].values()
        if verdict.reason == "trivial" and any(each.status is Status.WRONG for each in others):
            return Safety.UNTESTED
        return Safety.SAFE

    def causes(self, target: Target) -> list[Finding]:
        """The findings behind the ops' faults on this target."""
        by_id = self.known.findings
        return [by_id[id] for id, its in self.affected.items() if its.results.get(target)]

    def unexplained(self, target: Target) -> Iterator[tuple[str, str, Verdict]]:
        for op, check, verdict in self.verdicts(target):
            causes = self.known.behind(op, check, verdict, target.dtype)
            if verdict.status.is_fault and not causes:
                yield op, check, verdict

    def checks_by_reason(self, targets: Sequence[Target], status: Status) -> dict[str, list[str]]:
        """For each reason code of this status, its checks. Checks of unusual calls are left out."""
        checks = defaultdict(list)
        for _, check, verdict in self.verdicts(*targets):
            if verdict.status is status and check not in _ABOUT_UNUSUAL_CALLS:
                for code in verdict.reason.split():
                    checks[code].append(check)
        return {code: in_order(names) for code, names in checks.items()}
