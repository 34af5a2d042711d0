"""Reads pinned.toml: the samples that every sweep runs in all layouts, as `--thorough` does."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Pin(NamedTuple):
    key: str  # as `Sample.key`
    check: str


@cache
def all_pins() -> dict[str, tuple[Pin, ...]]:
    """By op."""
    table = tomllib.loads(Path(__file__).with_name("pinned.toml").read_text())
    return {
        op: tuple(Pin(key, check) for key, checks in samples.items() for check in checks)
        for op, samples in table.items()
    }
