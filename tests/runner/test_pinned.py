from dataclasses import replace

import pytest
import torch

from vmap_conformance.ops.pinned import Pin, all_pins
from vmap_conformance.runner.evaluator import Evaluator, pinned_cases


def with_pin(op, key, check):
    return Evaluator(replace(op, pins=[Pin(key, check)]))


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="samples of 2.13")
@pytest.mark.parametrize("name", all_pins())
def test_every_pin_shows_a_fault(evaluator_for, name):
    evaluator = evaluator_for(name)
    for pin in all_pins()[name]:
        cases = pinned_cases(pin, evaluator.pools[0])
        with evaluator.trying(pin.check) as try_case:
            assert any(try_case(case)[1].status.is_fault for case in cases), pin


def test_pins_stay_few():
    """Another backend has none, so a kind of fault belongs in a generator."""
    assert sum(map(len, all_pins().values())) < 30


def test_a_pin_adds_cases_to_its_own_checks_alone(evaluator_for):
    plain = evaluator_for("cumsum")
    pinned = with_pin(plain.op, "0/other_ranks/1", "vmap")
    assert pinned.result("vmap").cases > plain.result("vmap").cases
    assert pinned.result("vmap_grad").cases == plain.result("vmap_grad").cases


@pytest.mark.parametrize("check", ["vmap", "grad"])
def test_a_pin_whose_sample_is_gone_is_counted(evaluator_for, check):
    plain = evaluator_for("cumsum")
    got, want = with_pin(plain.op, "9999", check).result(check), plain.result(check)
    assert (got.verdict, got.cases) == (want.verdict, want.cases)
    assert got.excused == want.excused | {"lost-pin": 1}
