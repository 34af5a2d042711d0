"""Runs all the cases of one op under one check, in this process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch

from vmap_conformance.checks.case import Case, Setting, Trial
from vmap_conformance.checks.registry import CHECKS
from vmap_conformance.internals.fallbacks import watching_fallbacks
from vmap_conformance.internals.opinfo_db import without_reseeding
from vmap_conformance.ops import breadcrumb
from vmap_conformance.ops.op import NotApplicable, Op, dtype_name
from vmap_conformance.ops.pool import Pool
from vmap_conformance.ops.sample import Sample
from vmap_conformance.ops.seeding import seed_globally
from vmap_conformance.records.result import Result, Status
from vmap_conformance.runner.judge import Outcome, judge
from vmap_conformance.runner.limitations import attribute
from vmap_conformance.runner.references import Loops, References

THOROUGH_SEEDS = 2


def cases_of(check: str, pool: Pool) -> Iterator[Case]:
    """The check's own choice, then every case of each sample that is pinned to it."""
    yield from CHECKS[check].cases(pool)
    for label, checks in pool.op.pinned.items():
        if check in checks and not pool.thorough:
            yield from pinned_cases(check, pool, label)


def pinned_cases(check: str, pool: Pool, label: str) -> Iterator[Case]:
    with suppress(NotApplicable):  # another release or dtype may lack the sample
        cases = CHECKS[check].cases(pool.around(label))
        yield from (case for case in cases if case.sample.label == label)


class Evaluator:
    """Holds one op's samples and references, so that its checks share them."""

    def __init__(self, op: Op, seed: int = 0, api: str = "torch.func", thorough: bool = False):
        self.op = op
        self.api = import_module(api)
        seeds = range(seed, seed + (THOROUGH_SEEDS if thorough else 1))
        self.pools = [Pool(op, each, thorough) for each in seeds]

    def result(self, check: str, until_fault: bool = False) -> Result:
        return self.examine(check, until_fault)[0]

    def examine(
        self, check: str, until_fault: bool = False
    ) -> tuple[Result, list[tuple[Case, Outcome]]]:
        """The result, and the cases that earned its status."""
        start = time.process_time()
        tally = _Tally()
        no_cases = CHECKS[check].if_no_cases
        try:
            for pool in self.pools:
                with self.trying(check, pool) as try_case:
                    for case in cases_of(check, pool):
                        if until_fault and tally.status.is_fault:
                            break
                        tally.add(case, try_case(case)[1])
                        no_cases = "nothing-comparable"
        except NotApplicable as reason:
            no_cases = str(reason)
        worst_case, outcome = tally.worst[0] if tally.worst else (None, None)
        result = Result(
            self.op.name,
            check,
            dtype_name(self.op.dtype),
            tally.status,
            tally.reason or (no_cases if tally.status is Status.UNTESTED else ""),
            cases=tally.compared,
            trivial=tally.trivial,
            same_lanes=tally.same_lanes,
            left_out=self.pools[0].left_out,
            case=str(worst_case or ""),
            detail=outcome.detail if outcome else "",
            seconds=round(time.process_time() - start, 3),
        )
        return result, tally.worst

    @contextmanager
    def trying(
        self, check: str, pool: Pool | None = None, api: Any = None
    ) -> Iterator[Callable[[Case], tuple[Trial, Outcome]]]:
        """Yields a function that runs one case of the check."""
        pool = pool or self.pools[0]
        setting = Setting(api or self.api, pool.seed)

        @lru_cache(maxsize=1)  # a sample's cases come in a row
        def loops_of(sample: Sample) -> Loops:
            return {}

        def try_case(case: Case) -> tuple[Trial, Outcome]:
            trial = CHECKS[check].trial(case, setting)
            references = References(trial, loops=loops_of(case.sample))
            if trial.shared_as:
                references = pool.memo.setdefault(trial.shared_as, references)
            if case.sample.derivation:
                # A reference that crashes on a made-up input says nothing about the transform.
                try:
                    breadcrumb.probe(f"{check} {case}")
                except RuntimeError:
                    return trial, Outcome(Status.UNTESTED)
                references.plain  # noqa: B018
            breadcrumb.leave(str(case))
            outcome = judge(trial, references, take_fallbacks)
            return trial, attribute(outcome, trial, lambda other: try_case(other)[1])

        with watching_fallbacks() as take_fallbacks, without_reseeding(), torch.enable_grad():
            seed_globally(self.op.device, pool.seed, self.op.name, check)
            yield try_case


class _Tally:
    def __init__(self) -> None:
        self.status = Status.UNTESTED
        self.worst: list[tuple[Case, Outcome]] = []
        self.codes: set[str] = set()
        self.compared = self.trivial = self.same_lanes = 0

    def add(self, case: Case, outcome: Outcome) -> None:
        self.compared += outcome.compared
        self.trivial += outcome.compared and outcome.trivial
        self.same_lanes += outcome.compared and case.has_same_lanes
        if outcome.status.severity > self.status.severity:
            self.status, self.worst, self.codes = outcome.status, [], set()
        if outcome.status is self.status and self.status.severity > Status.PASS.severity:
            self.worst.append((case, outcome))
            self.codes |= outcome.codes

    @property
    def reason(self) -> str:
        if self.status is Status.PASS and self.trivial == self.compared:
            return "trivial"
        return " ".join(sorted(self.codes))
