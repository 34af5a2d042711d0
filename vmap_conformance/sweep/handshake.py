"""What the controller tells a worker as it starts."""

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


def introduce(done: Iterable[Key]) -> dict[str, Any]:
    return {"versions": _versions(), "pid": os.getpid(), "done": [tuple(key) for key in done]}


def accept(introduction: dict[str, Any]) -> set[Key]:
    """Refuses to work for a controller of other versions. Returns what needs no running."""
    if introduction["versions"] != _versions():
        raise UsageError(
            f"the worker on {socket.gethostname()} has {_versions()}, "
            f"but this run is of {introduction['versions']}"
        )
    return {Key(*key) for key in introduction["done"]}
