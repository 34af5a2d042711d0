"""`explain`, `coverage` and `audit`."""

import os
import re
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import product, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from vmap_conformance.cli.parameters import options_from, sweep_flags
from vmap_conformance.errors import HarnessError, UsageError
from vmap_conformance.knowledge.known_issues import known_issues_of
from vmap_conformance.knowledge.selection import select_ops
from vmap_conformance.results.atomic import write_atomically
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Key
from vmap_conformance.results.store import Store
from vmap_conformance.text import printable

_MAX_NAME = 150  # of an op, in the name of a file


@click.command()
@click.argument("op")
@click.argument("checks", metavar="[CHECK]", required=False)
@sweep_flags(
    *("dtype", "device", "seed", "timeout", "rules", "api", "compile-backend"),
    *("import", "db", "expected"),
)
@click.option(
    "--out",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=".",
    help="The folder for the repro scripts. Default: the current one.",
)
def explain(op: str, out: Path, **flags: Any) -> None:
    """Why an op has its status: the smallest case, its cause, and a repro script for each fault.

    OP is any name that `lookup` takes. One that stands for several ops explains each.
    """
    options = options_from(flags)
    known = known_issues_of(Store.locate(options.expected, bool(options.db)))

    from vmap_conformance.diagnose.explanation import explain_in_sandbox
    from vmap_conformance.runner.sandbox import Sandbox
    from vmap_conformance.runner.session import Session

    session = Session(options)
    ops = select_ops(list(session.catalog), op, own_ops=bool(options.db))
    with Sandbox(session, partial(Session, options)) as sandbox:
        sandbox.require_runnable(options.selected_checks())
        for key in starmap(Key, product(ops, options.selected_checks())):
            found = explain_in_sandbox(sandbox, *key)
            click.echo(found)
            for cause in known.behind(*key, found.result.verdict, options.dtype):
                click.echo(f"  finding {cause.advice}")
            if note := known.notes.about(key):
                click.echo(f"  note    {printable(note)}")
            if found.script:
                path = out / _script_name(key, session.catalog)
                write_atomically(path, found.script)
                click.echo(f"  repro   {path}")


def _script_name(key: Key, ops: Iterable[str]) -> str:
    """Where another op's script could get the same name, a checksum tells them apart."""

    def plain(op: str) -> str:
        return re.sub(r"[^A-Za-z0-9_]", "_", op[:_MAX_NAME])

    stem = f"{plain(key.op)}_{key.check}"
    prefixes = (f"{plain(op)}_".lower() for op in ops if op != key.op)
    rests = {stem.lower().removeprefix(p) for p in prefixes if stem.lower().startswith(p)}
    is_shared = not rests.isdisjoint([key.check, *DEFAULT_CHECKS])
    checksum = f"_{zlib.crc32(key.op.encode()):08x}" * (is_shared or len(key.op) > _MAX_NAME)
    return f"repro_{stem}{checksum}.py"


@click.command()
@sweep_flags("ops", "dtype", "device", "rules", "import", "db")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def coverage(form: str, **flags: Any) -> None:
    """Which public functions and aten overloads the sweep reaches."""
    options = options_from(flags)

    from vmap_conformance.reach.coverage import measure
    from vmap_conformance.runner.session import Session

    session = Session(options)
    ops = select_ops(list(session.catalog), options.ops, own_ops=bool(options.db))
    found = measure(session, ops)
    click.echo(found.to_json() if form == "json" else found)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--verify",
    is_flag=True,
    help="Also recompute calls at each site: a vmap by a loop, and a derivative by plain autograd "
    "and finite differences.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def audit(script: str, args: Sequence[str], verify: bool, is_module: bool) -> int:
    """Run a program, and list its fallbacks and the known faults within its reach.

    The exit status is the program's own. If that is 0, it is 1 where --verify found a disagreement
    or could not verify a call. All that follows SCRIPT goes to the program.
    """
    if args[:1] == ("--",):
        args = args[1:]
    elif "--verify" in args and not verify:
        raise UsageError(
            f"--verify after {script} would go to the program. Put it before {script} or, if it "
            f"is the program's own, write `{script} -- --verify`"
        )
    if not (_is_a_module(script) if is_module else Path(script).is_file()):
        raise UsageError(f"no such {'module' if is_module else 'script'}: {script}")
    with TemporaryDirectory() as folder:
        runner = sys.executable, "-m", "vmap_conformance.api.auditing.program"
        status = _wait_for([*runner, folder, str(int(verify)), str(int(is_module)), script, *args])
        if not Path(folder, "main").exists():
            raise HarnessError(f"the audit did not start (exit status {status})")
        files = [Path(folder, "main"), *sorted(Path(folder).glob("forked-*"))]
        saved = [file.read_text(encoding="utf-8").partition("\n") for file in files]
    main_report, *forked = dict.fromkeys(report for _, _, report in saved)
    click.echo("\n\nIn a forked process:\n".join([main_report, *forked]))
    own_status = max(int(text) for text, _, _ in saved)
    return 3 if own_status == 3 else status or own_status


def _is_a_module(name: str) -> bool:
    """Only the top package is looked for, since finding the rest would import it."""
    top = name.partition(".")[0]
    return bool(top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top)))


def _wait_for(command: list[str]) -> int:
    """Its exit status as a shell gives it. This process outlives a signal, to print the report."""
    with subprocess.Popen(command) as child:
        handlers = {
            signal.SIGINT: lambda *_: None,  # the terminal sends it to the child as well
            signal.SIGTERM: lambda *_: child.terminate(),
        }
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            status = child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return 128 - status if status < 0 else status
