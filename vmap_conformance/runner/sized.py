"""The evaluator behind `check`, which keeps a large function within a budget."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from vmap_conformance.checks.case import Case, Trial
from vmap_conformance.checks.registry import check_named
from vmap_conformance.judge.references import Loops, References
from vmap_conformance.ops.op import Op
from vmap_conformance.ops.pinned import Pin
from vmap_conformance.results.result import Status
from vmap_conformance.results.run_header import DEFAULT_BACKEND
from vmap_conformance.runner.budget import BUDGET, SMALL, Budget, work_of
from vmap_conformance.runner.evaluator import Evaluator
from vmap_conformance.runner.excerpt import is_large, with_excerpt
from vmap_conformance.runner.lean_pool import LeanPool
from vmap_conformance.runner.tally import Tally
from vmap_conformance.samples.pool import Pool

_OF_A_FEW_OPS = 50_000  # work
_HUGE = 500_000  # elements


class SizedEvaluator(Evaluator):
    """`budget` is a multiple of the usual one, and is shared among the `checks`."""

    def __init__(
        self,
        op: Op,
        seed: int = 0,
        compile_backend: str = DEFAULT_BACKEND,
        budget: float = 1.0,
        checks: Sequence[str] = (),
    ) -> None:
        super().__init__(op, seed, compile_backend=compile_backend)
        self.left_out: Counter[str] = Counter()  # cases, by check
        self.on_case: Callable[[int, int], None] = lambda number, count: None
        self._budget = Budget(budget * BUDGET, checks)
        self._work = 0
        self._lean = LeanPool(op, seed)

    @property
    def samples_left_out(self) -> int:
        return self._lean.samples_left_out

    def fit_to_size(self) -> None:
        """To be called before any check. A small function is left with every case."""
        self._work = max(map(work_of, self._lean.as_drawn), default=0)
        if self._work > SMALL:
            self.pools = [self._lean]

    def _cases(self, check: str, pool: Pool) -> Iterator[Case | Pin]:
        cases = [*map(_reaching_its_outputs, check_named(check).cases(pool))]
        if pool is self._lean:
            chosen = self._budget.choose(check, cases)
            self.left_out[check], cases = len(cases) - len(chosen), chosen
        for number, case in enumerate(cases, start=1):
            self.on_case(number, len(cases))
            yield case
            if case.sample.size > _HUGE:
                gc.collect()  # references hold their copies of the batch in cycles

    def _closer_looks(self, case: Case) -> Iterator[Case]:
        count = 0 if is_large(case) else 1 if self._work > SMALL else None
        return islice(super()._closer_looks(case), count)

    def _is_settled(self, tally: Tally) -> bool:
        """No status is worse than `wrong`, and each conviction takes hundreds of calls."""
        if self._work <= _OF_A_FEW_OPS or tally.status is not Status.WRONG:
            return False
        has_plain_call = any(case.is_plain for case, _, _ in tally.on_own_samples)
        return has_plain_call and "dtype" not in tally.worst[-1][1].codes

    def _prepared(self, trial: Trial, loops: Loops) -> tuple[Trial, References]:
        return with_excerpt(trial) if is_large(trial.case) else super()._prepared(trial, loops)


def _reaching_its_outputs(case: Case) -> Case:
    """A part of a module's state may be unused, and vmap misplaces an output that has no lanes."""
    state = set(case.sample.state)
    layouts = (
        replace(x, out_dim=0) if x.out_dim and set(x.batched) < state else x for x in case.layouts
    )
    return replace(case, layouts=tuple(layouts)) if state else case
