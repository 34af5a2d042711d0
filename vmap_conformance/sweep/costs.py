"""Orders and splits ops by their cost, which `benchmarks/op_costs.py` records in costs.json."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

COSTS_FILE = Path(__file__).with_name("costs.json")
_UNKNOWN_COST = 10


def recorded_costs() -> dict[str, int]:
    return json.loads(COSTS_FILE.read_text())


def _costliest_first(ops: Sequence[str]) -> list[tuple[str, int]]:
    costs = recorded_costs()
    return sorted(((op, costs.get(op, _UNKNOWN_COST)) for op in ops), key=lambda p: (-p[1], p[0]))


def in_running_order(ops: Sequence[str]) -> list[str]:
    """Cheap ops last. xdist hands out consecutive tests, so the costly ones are mixed."""
    names = [op for op, _ in _costliest_first(ops)]
    costly, cheap = names[: len(names) // 2], names[len(names) // 2 :]
    random.Random(0).shuffle(costly)
    return costly + cheap


def shard(ops: Sequence[str], index: int, count: int) -> list[str]:
    """The `index`th of `count` parts, from 1."""
    parts: list[list[str]] = [[] for _ in range(count)]
    totals = [0] * count
    for op, cost in _costliest_first(ops):
        lightest = totals.index(min(totals))
        parts[lightest].append(op)
        totals[lightest] += cost
    return parts[index - 1]
