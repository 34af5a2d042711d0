"""Keeps the garbage collector away from torch's million lasting objects."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Nothing is collected in the block, and no later collection walks what it leaves."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@atexit.register
def _thaw() -> None:
    """Exiting is faster with the objects left frozen, but triton would report them as leaked."""
    if "triton" in sys.modules:
        gc.unfreeze()
