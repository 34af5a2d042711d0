"""Runs a user's program as `python` would."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from vmap_conformance.errors import UsageError


def run_program(name: str, args: Sequence[str], is_module: bool) -> int:
    """Returns its exit status."""
    sys.argv = [name, *args]
    sys.path.insert(0, os.getcwd() if is_module else str(Path(name).resolve().parent))
    if is_module and not _exists(name):
        raise UsageError(f"no such module: {name}")
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _exists(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False
