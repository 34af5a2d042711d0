"""What the runner skips or shares must not change a verdict."""

import pytest
import torch

from vmap_conformance.checks.case import Setting
from vmap_conformance.checks.registry import check_named
from vmap_conformance.judge.compare import are_equal
from vmap_conformance.judge.references import References
from vmap_conformance.samples.effort import Effort


@pytest.mark.parametrize("check", ["vmap", "vmap_empty", "vmap_errors", "vmap_grad", "vmap_jvp"])
def test_trials_that_share_a_loop_would_each_get_the_same(evaluator_for, check):
    pool = evaluator_for("linalg.cross").pools[0].with_effort(Effort.for_pin("0"))
    firsts, shared = {}, 0
    for case in check_named(check).cases(pool):
        trial = check_named(check).trial(case, Setting(torch.func, 0))
        own = References(trial).plain
        first = firsts.setdefault((case.sample, trial.loop_key), own)
        shared += first is not own
        assert type(first.error) is type(own.error)
        assert own.error or are_equal(own.value, first.value)
    assert shared


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="a fault of 2.13")
def test_stopping_at_a_fault_skips_only_what_follows_one(evaluator_for):
    faulty, sound = evaluator_for("index_fill"), evaluator_for("sin")
    cut = faulty.result("vmap", until_fault=True)
    assert cut.status.is_fault
    assert cut.cases < faulty.result("vmap").cases
    assert sound.result("vmap", until_fault=True).cases == sound.result("vmap").cases
