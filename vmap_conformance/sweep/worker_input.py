"""What the controller sends each xdist worker at its start, in xdist's `workerinput`."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vmap_conformance.errors import UsageError
from vmap_conformance.results.result import Key
from vmap_conformance.results.target import installed_torch
from vmap_conformance.version import __version__


def _versions() -> str:
    torch = "none"
    with suppress(UsageError):  # an unrelated test run may have no torch
        torch = installed_torch()
    return f"torch {torch} and vmap-conformance {__version__}"


def make(done: Iterable[Key]) -> dict[str, Any]:
    return {"versions": _versions(), "pid": os.getpid(), "done": [tuple(key) for key in done]}


def read(given: dict[str, Any]) -> set[Key]:
    """Returns the tests that a resumed log already has. Raises if the versions differ."""
    if given["versions"] != _versions():
        raise UsageError(
            f"the worker on {socket.gethostname()} has {_versions()}, "
            f"but this run is of {given['versions']}"
        )
    return {Key(*key) for key in given["done"]}
