"""Reads pinned.toml: the samples that every sweep runs as a thorough one would."""

import tomllib
from functools import cache
from pathlib import Path

Pins = dict[str, list[str]]  # for each sample's label, its checks


@cache
def all_pins() -> dict[str, Pins]:
    return tomllib.loads(Path(__file__).with_name("pinned.toml").read_text())
