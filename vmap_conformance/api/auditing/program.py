"""Runs a user's program under the audit, as `python` would. `vmap-conformance audit` starts it.

The report is saved whenever it changes, so it outlives a program that is killed or exits hard.
"""

import atexit
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vmap_conformance.api.auditing.audit import auditing
from vmap_conformance.api.auditing.report import Findings
from vmap_conformance.results.atomic import write_atomically


def main(folder: str, verify: str, is_module: str, name: str, *args: str) -> int:
    """`verify` and `is_module` are "1" or "0". Each process that the program forks has a report."""
    own_process = os.getpid()

    def save(findings: Findings) -> None:
        status = 3 if findings.harness_errors else int(not findings.ok)
        file = "main" if os.getpid() == own_process else f"forked-{os.getpid()}"
        write_atomically(Path(folder, file), f"{status}\n{findings}")

    # The audit lasts until the process exits, since the program's threads may outlive its script.
    stack = ExitStack()
    findings = stack.enter_context(auditing(verify == "1", save))
    atexit.register(stack.close)
    stack.callback(save, findings)
    save(findings)
    return _run(name, args, is_module == "1")


def _run(name: str, args: Sequence[str], is_module: bool) -> int:
    """Returns its exit status."""
    sys.argv = [name, *args]
    sys.path.insert(0, os.getcwd() if is_module else str(Path(name).resolve().parent))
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
