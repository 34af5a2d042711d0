"""The default sweep catches every deliberately wrong rule, and passes its correct twin."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.planted import PLANTED
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Status
from vmap_conformance.results.store import SHIPPED, Store

pytestmark = pytest.mark.xdist_group("planted")
each_plant = pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.fault)


def sweep(form):
    command = [sys.executable, "-m", "tests.planted.sweep", form]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {(found["op"], found["check"]): found for found in json.loads(done.stdout)}


@pytest.fixture(scope="module")
def wrong():
    return sweep("wrong")


@pytest.fixture(scope="module")
def right():
    return sweep("right")


def test_there_are_enough():
    assert len({plant.op for plant in PLANTED}) == len(PLANTED) >= 25


@each_plant
def test_wrong_rule_is_caught(wrong, plant):
    assert wrong[plant.op, plant.check]["status"] in ("wrong", "accepts", "error")


@each_plant
def test_correct_twin_passes(right, plant):
    store = Store(SHIPPED)
    stock = store.read(store.nearest(Options().target()))
    assert right[plant.op, plant.check]["status"] in ("pass", "fallback")
    faults = [
        key for key, r in right.items() if key[0] == plant.op and Status(r["status"]).is_fault
    ]
    assert [key for key in faults if not stock[key].status.is_fault] == []
