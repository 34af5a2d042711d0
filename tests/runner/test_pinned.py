from dataclasses import replace

import pytest
import torch

from vmap_conformance.ops.pinned import all_pins
from vmap_conformance.runner.evaluate import Evaluator, pinned_cases


def with_pins(op, pinned):
    return Evaluator(replace(op, pinned=pinned))


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="samples of 2.13")
@pytest.mark.parametrize("name", all_pins())
def test_every_pin_shows_a_fault(evaluator_for, name):
    evaluator = evaluator_for(name)
    for label, checks in all_pins()[name].items():
        for check in checks:
            cases = pinned_cases(check, evaluator.pools[0], label)
            with evaluator.trying(check) as try_case:
                assert any(try_case(case)[1].status.is_fault for case in cases), (label, check)


def test_a_pin_adds_cases_to_its_own_checks_alone(evaluator_for):
    plain = evaluator_for("cumsum")
    pinned = with_pins(plain.op, {"sample 0, all tensors a rank higher": ["vmap"]})
    assert pinned.result("vmap").cases > plain.result("vmap").cases
    assert pinned.result("vmap_grad").cases == plain.result("vmap_grad").cases


@pytest.mark.parametrize("check", ["vmap", "grad", "vmap_inplace"])
def test_a_pin_whose_sample_is_gone_changes_nothing(evaluator_for, check):
    plain = evaluator_for("argmax")
    got, want = with_pins(plain.op, {"sample 9999": [check]}).result(check), plain.result(check)
    assert (got.verdict, got.cases) == (want.verdict, want.cases)
