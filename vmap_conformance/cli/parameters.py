"""Parameters that several commands share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from vmap_conformance.errors import UsageError
from vmap_conformance.reports import region
from vmap_conformance.results import run_log
from vmap_conformance.results.atomic import write_atomically
from vmap_conformance.results.options import Options
from vmap_conformance.sweep.flags import FLAGS

Command = TypeVar("Command", bound=Callable[..., Any])
FILE = click.Path(dir_okay=False, path_type=Path)
expected_option = click.option("--expected", metavar="DIR", help="The folder of expect files.")
partial_option = click.option(
    "--partial", is_flag=True, help="Accept run logs that were cut short, or lack a shard."
)


def output_options(command: Command) -> Command:
    into = f"Replace what lies between {region.START} and its end."
    command = click.option("--into", type=FILE, help=into)(command)
    output = "Write this file, not standard output."
    return click.option("-o", "--output", type=FILE, help=output)(command)


def deliver(text: str, output: Path | None, into: Path | None) -> None:
    if output and into:
        raise UsageError("give either --output or --into")
    if into:
        region.fill_region(into, text)
    elif output:
        write_atomically(output, text)
    else:
        click.echo(text.encode(), nl=False)


def merged_logs(runs: Mapping[Path, run_log.Run], partial: bool) -> run_log.Run:
    run = run_log.merge_runs(runs, partial)
    if run.header.format == 1 and not run.is_full_sweep:
        click.echo("A run log of format 1 does not say whether its run finished.", err=True)
    return run


def sweep_flags(*names: str) -> Callable[[Command], Command]:
    """Adds the named flags of a sweep, or all of them."""

    def decorate(command: Command) -> Command:
        for flag in reversed([flag for flag in FLAGS if flag.name in names or not names]):
            kind: dict[str, Any] = {"metavar": flag.metavar, "type": flag.type}
            kind = {**kind, "multiple": flag.repeatable} if flag.metavar else {"is_flag": True}
            command = click.option(f"--{flag.name}", flag.field, help=flag.help, **kind)(command)
        return command

    return decorate


def options_from(flags: dict[str, Any]) -> Options:
    return Options(**{field: value for field, value in flags.items() if value is not None})
