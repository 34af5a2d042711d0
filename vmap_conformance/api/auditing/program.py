"""Runs a user's program under the audit, as `python` would. `vmap-conformance audit` starts it.

The report is saved whenever it changes, so it outlives a program that is killed or exits hard.
"""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from vmap_conformance.api.auditing.audit import auditing
from vmap_conformance.api.auditing.report import Findings
from vmap_conformance.results.atomic import write_atomically


def main(report: str, verify: str, is_module: str, name: str, *args: str) -> int:
    """`verify` and `is_module` are "1" or "0"."""
    own_process = os.getpid()

    def save(findings: Findings) -> None:
        if os.getpid() == own_process:  # the program may fork
            status = 3 if findings.harness_errors else int(not findings.ok)
            write_atomically(Path(report), f"{status}\n{findings}")

    with auditing(verify == "1", save) as findings:
        try:
            save(findings)
            return _run(name, args, is_module == "1")
        finally:
            save(findings)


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
