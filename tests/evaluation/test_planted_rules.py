"""The default sweep catches every deliberately wrong rule, and passes its correct twin."""

import pytest

from tests.planted.rules import PLANTED
from vmap_conformance.records.options import Options
from vmap_conformance.records.result import Status
from vmap_conformance.records.store import SHIPPED, Store

pytestmark = pytest.mark.xdist_group("planted")
each_plant = pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.fault)


def sweep(shell, module, checks):
    ops = ",".join(plant.op for plant in PLANTED)
    return shell.results("--import", module, "--ops", ops, "--checks", checks, "-n", 0)


@pytest.fixture(scope="module")
def wrong(module_shell):
    return sweep(module_shell, "tests.planted.wrong", ",".join({p.check for p in PLANTED}))


@pytest.fixture(scope="module")
def right(module_shell):
    return sweep(module_shell, "tests.planted.right", "vmap*,grad_vmap")


def test_there_are_enough():
    assert len({plant.op for plant in PLANTED}) == len(PLANTED) >= 25


@each_plant
def test_wrong_rule_is_caught(wrong, plant):
    assert wrong[plant.op, plant.check]["status"] in ("wrong", "accepts", "error")


@each_plant
def test_correct_twin_passes(right, plant):
    assert right[plant.op, plant.check]["status"] in ("pass", "fallback")
    store = Store(SHIPPED)
    stock = store.read(store.nearest(Options().target()))
    faults = [
        key for key, r in right.items() if key[0] == plant.op and Status(r["status"]).is_fault
    ]
    assert [key for key in faults if not stock[key].status.is_fault] == []
