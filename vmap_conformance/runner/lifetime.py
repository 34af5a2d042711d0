"""Keeps helper processes from outliving the one that started them."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        # The kernel's signal also ends a process that hangs while holding the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def cause_of_death(exit_code: int | None) -> str:
    with suppress(ValueError, TypeError):
        return signal.Signals(-exit_code).name  # type: ignore[operator]
    return f"exit status {exit_code}"


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
