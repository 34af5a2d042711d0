"""Runs the repro of a finding in a process of its own, since some of them crash."""

import json
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple

_TIME_LIMIT = 300  # seconds
_MAX_LINES = 20  # of one tensor


class Ending(NamedTuple):
    torch: str
    failure: str = ""  # empty if the script passed
    # The two sides of the comparison that failed, if one did.
    got: str = ""
    expected: str = ""


def run_script(script: str, torch: str) -> Ending:
    """`torch` is the installed version."""
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "ending.json")
        # -P keeps this folder, whose trace.py hides the standard library's, off the path.
        command = [sys.executable, "-P", __file__, str(reply)]
        try:
            done = subprocess.run(
                command, input=script.encode(), capture_output=True, cwd=folder, timeout=_TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            return Ending(torch, f"The script did not end in {_TIME_LIMIT} seconds.")
        if reply.exists():
            return Ending(torch, *json.loads(reply.read_text()))
    status = done.returncode
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Ending(torch, f"The process died: {cause}.")


def _ending_of(script: str) -> list[str]:
    import torch

    try:
        exec(compile(script, "<repro>", "exec"), {"__name__": "__main__"})
    except Exception as error:
        failure = "".join(traceback.format_exception_only(error)).strip()
        torch.set_printoptions(threshold=60, edgeitems=2, linewidth=100)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code is torch.testing.assert_close.__code__:
                return [failure, *(_shown(frame.f_locals[side]) for side in ("actual", "expected"))]
        return [failure]
    return []


def _shown(value: Any) -> str:
    """torch prints a line for each row, however short the rows are."""
    text = repr(value)
    if text.count("\n") > _MAX_LINES and hasattr(value, "flatten"):
        return f"{value.flatten()!r}, flattened from {tuple(value.shape)}"
    return text


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_ending_of(sys.stdin.buffer.read().decode())))
