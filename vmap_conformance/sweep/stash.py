"""What the plugin keeps in pytest's stash. Every pytest run loads this, so imports are late."""

import os
from typing import TYPE_CHECKING, Any

import pytest

from vmap_conformance.sweep.flags import FLAGS

if TYPE_CHECKING:
    from vmap_conformance.results.options import Options
    from vmap_conformance.sweep.controller import Controller

CONTROLLER = pytest.StashKey["Controller"]()
# What a test or a collector tells the controller. It travels on pytest's report.
MESSAGE = pytest.StashKey[dict[str, Any]]()


def options_of(config: pytest.Config) -> "Options":
    from vmap_conformance.results.options import Options

    given = {flag.field: config.getoption(f"vmap_{flag.field}") for flag in FLAGS}
    return Options(**{field: value for field, value in given.items() if value is not None})


def controller_of(config: pytest.Config) -> "Controller":
    if CONTROLLER not in config.stash:
        from vmap_conformance.sweep.controller import Controller

        # expecttest itself accepts on any value, even 0.
        accept = os.environ.get("EXPECTTEST_ACCEPT", "").lower() not in ("", "0", "false", "no")
        config.stash[CONTROLLER] = Controller(options_of(config), accept)
    return config.stash[CONTROLLER]
