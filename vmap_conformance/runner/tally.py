"""Adds the rulings on a check's cases up to one result."""

from collections import Counter
from dataclasses import dataclass, field

from vmap_conformance.checks.case import Case
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.results.result import Status


@dataclass
class Tally:
    status: Status = Status.UNTESTED  # the worst so far
    worst: list[tuple[Case, Ruling]] = field(default_factory=list)  # if worse than a pass
    on_own_samples: list[tuple[Case, Status, str]] = field(default_factory=list)  # with the detail
    faults: list[tuple[Case, Ruling]] = field(default_factory=list)  # of a user's function
    excused: Counter[str] = field(default_factory=Counter)
    compared: int = 0
    trivial: int = 0
    same_lanes: int = 0
    compared_the_example: bool = False

    def add(self, case: Case, ruling: Ruling) -> None:
        self.compared += ruling.compared
        self.trivial += ruling.compared and ruling.trivial
        self.same_lanes += ruling.compared and case.has_same_lanes
        has_arguments = len(case.sample.tensors) > len(case.sample.state)
        if case.batches_an_argument or not (case.layouts and has_arguments):
            self.compared_the_example |= ruling.compared
        self.excused.update(ruling.excused)
        if ruling.status.is_fault and Trait.USERS_OWN in case.sample.op.traits:
            self.faults.append((case, ruling))
        if not case.sample.derivation:
            self.on_own_samples.append((case, ruling.status, ruling.detail))
        if ruling.status.severity > self.status.severity:
            self.status, self.worst = ruling.status, []
        if ruling.status is self.status and self.status.severity > Status.PASS.severity:
            self.worst.append((case, ruling))

    @property
    def reason(self) -> str:
        if self.status is Status.PASS and self.trivial == self.compared:
            return "trivial"
        return " ".join(sorted({code for _, ruling in self.worst for code in ruling.codes}))
