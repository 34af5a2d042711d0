"""`explain`, `coverage` and `audit`."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from vmap_conformance.cli.parameters import options_from, sweep_flags
from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.records.atomic import write_atomically
from vmap_conformance.records.notes import read_notes
from vmap_conformance.records.options import select
from vmap_conformance.records.store import Store
from vmap_conformance.text import printable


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
    """Why an op has its status: the smallest case, and a repro script for each fault."""
    options = options_from(flags)
    notes = read_notes(Store.locate(options.expected, bool(options.db)).shown_folder)

    from vmap_conformance.evaluation.session import Session
    from vmap_conformance.explain.explanation import explain_in_sandbox
    from vmap_conformance.isolation.sandbox import Sandbox

    session = Session(options)
    if op not in session.catalog:
        raise unknown("op", op, session.catalog)
    with Sandbox(session, partial(Session, options)) as sandbox:
        sandbox.require_runnable(options.selected_checks())
        for check in options.selected_checks():
            found = explain_in_sandbox(sandbox, op, check)
            click.echo(found)
            if note := notes.about(found.result.key):
                click.echo(f"  note    {printable(note)}")
            if found.script:
                path = out / f"repro_{re.sub(r'[^A-Za-z0-9_]', '_', op)}_{check}.py"
                write_atomically(path, found.script)
                click.echo(f"  repro   {path}")


@click.command()
@sweep_flags("ops", "dtype", "device", "rules", "import", "db")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def coverage(form: str, **flags: Any) -> None:
    """Which public functions and aten overloads the sweep reaches."""
    options = options_from(flags)

    from vmap_conformance.coverage import measure
    from vmap_conformance.evaluation.session import Session

    session = Session(options)
    found = measure(session, select("op", options.ops, list(session.catalog)))
    click.echo(found.to_json() if form == "json" else found)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--verify",
    is_flag=True,
    help="Also recompute the first call at each site: a vmap by loop, and a derivative by plain "
    "autograd and finite differences.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def audit(script: str, args: Sequence[str], verify: bool, is_module: bool) -> int:
    """Run a program, and list its fallbacks and the known faults within its reach.

    The exit status is the program's own or, if that is 0 and --verify found a disagreement, 1.
    """
    if not is_module and not Path(script).is_file():
        raise UsageError(f"no such script: {script}")

    from vmap_conformance.auditing.audit import audit as auditing
    from vmap_conformance.auditing.program import run_program

    with auditing(verify=verify) as findings:
        status = run_program(script, args, is_module)
    click.echo(findings)
    return status or int(bool(findings.disagreements))


ALL = [explain, coverage, audit]
