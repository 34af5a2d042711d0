"""`table` and `diff`, which read files and import no torch."""

from pathlib import Path

import click

from vmap_conformance.cli.parameters import (
    deliver,
    expected_option,
    merged_logs,
    output_options,
    partial_option,
)
from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.reports import data_formats, page, terminal
from vmap_conformance.reports import diff as diff_report
from vmap_conformance.reports import table as table_report
from vmap_conformance.results import expect_file, run_log
from vmap_conformance.results.changes import Kind, changes_between, checks_covered
from vmap_conformance.results.result import Verdicts
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import Target
from vmap_conformance.text import plural

_FORMATS = {
    "markdown": table_report.as_markdown,
    "csv": data_formats.as_csv,
    "json": data_formats.as_json,
    "html": page.as_html,
    "svg": page.as_svg,
}


@click.command()
@click.option("--format", "form", type=click.Choice(list(_FORMATS)), default="markdown")
@click.option("--ops", metavar="A,B", help="Only these ops (names, globs, or spellings).")
@click.option("--checks", metavar="A,B", help="Only these checks.")
@click.option("--status", "statuses", metavar="A,B", help="Only results with these statuses.")
@click.option("--target", "targets", metavar="A,B", help="Such as torch-2.13 or '*/cpu-float64'.")
@output_options
@expected_option
def table(
    form: str, output: Path | None, into: Path | None, expected: str | None, **filters: str | None
) -> None:
    """The status table, from the expect files alone."""
    loaded = table_report.Table.load(Store.for_reports(expected), **filters)
    deliver(_FORMATS[form](loaded), output, into)
    for target in loaded.partial:
        click.echo(f"{loaded.title(target)}: {table_report.PARTIAL_NOTICE}", err=True)


@click.command()
@click.argument("before")
@click.argument("after", nargs=-1, required=True)
@click.option("--format", "form", type=click.Choice(["text", "markdown"]), default="text")
@partial_option
@expected_option
def diff(
    before: str, after: tuple[str, ...], form: str, partial: bool, expected: str | None
) -> int:
    """What changed from BEFORE to AFTER. Exits 1 on a regression.

    Each is a target (torch-2.13, or torch-2.13/cpu-float64-rules), an expect file, or run logs.
    Separate the logs of shards with commas; those of AFTER may also follow one another.
    """
    store = Store.for_reports(expected)
    sides = [_side(name, store, partial) for name in (before, ",".join(after))]
    (old, old_checks), (new, new_checks) = ((v, checks_covered(v, whole)) for v, whole in sides)
    # A side says nothing of what it left out.
    old = {key: verdict for key, verdict in old.items() if key.check in new_checks or key in new}
    new = {key: verdict for key, verdict in new.items() if key.check in old_checks or key in old}
    if not (old and new):
        raise UsageError("the two sides have no op and check in common")
    changes = changes_between(old, new)
    if form == "markdown":
        lines = list(diff_report.as_markdown(f"{before} to {' '.join(after)}", changes))
    else:
        lines = list(terminal.changes(changes, {})) or ["No changes."]
    click.echo("\n".join(lines))
    if not all(is_whole for _, is_whole in sides):
        shared = plural(len(old.keys() & new.keys()), "result")
        click.echo(f"A side is no whole sweep. The two have {shared} in common.", err=True)
    return int(any(change.kind is Kind.REGRESSION for change in changes))


def _side(name: str, store: Store, partial: bool) -> tuple[Verdicts, bool]:
    """Its verdicts, and whether they cover every op."""
    target = Target.parse(name.removesuffix("/"))
    if target is not None and target in store.targets():
        return store.read(target), not store.is_partial(target)
    paths = [Path(name)] if Path(name).is_file() else [Path(part) for part in name.split(",")]
    for path in paths:
        if not path.is_file():
            raise unknown("target or file", str(path), map(str, store.targets()))
    if len(paths) == 1 and not run_log.seems_a_log(paths[0]):
        target = Target.parse(f"{paths[0].resolve().parent.name}/{paths[0].stem}")
        if target and target.rules:  # it holds only what differs from its neighbour
            return _side(str(target), Store.for_reports(paths[0].resolve().parents[1]), partial)
        file = expect_file.read(paths[0])
        return file.verdicts, not file.is_partial
    run = merged_logs(paths, partial)
    return run.verdicts, run.has_every_op


ALL = [table, diff]
