"""`table` and `diff`, which read files and import no torch."""

from collections.abc import Collection
from pathlib import Path

import click

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.records import expect_file, run_log
from vmap_conformance.records.atomic import write_atomically
from vmap_conformance.records.changes import Kind, changes_between
from vmap_conformance.records.check_names import FIRST_CHECKS, LATER_CHECKS
from vmap_conformance.records.result import Verdicts
from vmap_conformance.records.store import Store
from vmap_conformance.records.target import Target
from vmap_conformance.reports import diff as diff_report
from vmap_conformance.reports import page, region, terminal
from vmap_conformance.reports import table as table_report

_FORMATS = {
    "markdown": table_report.as_markdown,
    "csv": table_report.as_csv,
    "json": table_report.as_json,
    "html": page.as_html,
    "svg": page.as_svg,
}
_FILE = click.Path(dir_okay=False, path_type=Path)
_expected = click.option("--expected", metavar="DIR", help="The folder of expect files.")


@click.command()
@click.option("--format", "form", type=click.Choice(list(_FORMATS)), default="markdown")
@click.option("--ops", metavar="A,B", help="Only these ops (names or globs).")
@click.option("--checks", metavar="A,B", help="Only these checks.")
@click.option("--status", "statuses", metavar="A,B", help="Only results with these statuses.")
@click.option("--target", "targets", metavar="A,B", help="Such as torch-2.13 or '*/cpu-float64'.")
@click.option("-o", "--output", type=_FILE, help="Write this file, not standard output.")
@click.option("--into", type=_FILE, help=f"Replace what lies between {region.START} and its end.")
@_expected
def table(
    form: str, output: Path | None, into: Path | None, expected: str | None, **filters: str | None
) -> None:
    """The status table, from the expect files alone."""
    if output and into:
        raise UsageError("give either --output or --into")
    text = _FORMATS[form](table_report.Table.load(Store.for_reports(expected), **filters))
    if into:
        region.fill_region(into, text)
    elif output:
        write_atomically(output, text)
    else:
        click.echo(text.encode(), nl=False)


@click.command()
@click.argument("before")
@click.argument("after", nargs=-1, required=True)
@click.option("--format", "form", type=click.Choice(["text", "markdown"]), default="text")
@_expected
def diff(before: str, after: tuple[str, ...], form: str, expected: str | None) -> int:
    """What changed from BEFORE to AFTER. Exits 1 on a regression.

    Each is a target (torch-2.13, or torch-2.13/cpu-float64-rules), an expect file, or run logs.
    Separate the logs of shards with commas; those of AFTER may also follow one another.
    """
    store = Store.for_reports(expected)
    sides = [_side(name, store) for name in (before, ",".join(after))]
    (old, old_checks), (new, new_checks) = ((v, _checks_covered(v, whole)) for v, whole in sides)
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
    return int(any(change.kind is Kind.REGRESSION for change in changes))


def _checks_covered(verdicts: Verdicts, has_every_op: bool) -> Collection[str]:
    """Those under which a missing result means that the op does not exist."""
    ops = {key.op for key in verdicts}
    later = [check for check in LATER_CHECKS if all((op, check) in verdicts for op in ops)]
    return (*FIRST_CHECKS, *later) if has_every_op else ()


def _side(name: str, store: Store) -> tuple[Verdicts, bool]:
    """Its verdicts, and whether they cover every op."""
    target = Target.parse(name.removesuffix("/"))
    if target is not None and target in store.targets():
        return store.read(target), True
    paths = [Path(name)] if Path(name).is_file() else [Path(part) for part in name.split(",")]
    for path in paths:
        if not path.is_file():
            raise unknown("target or file", str(path), map(str, store.targets()))
    if name.endswith(".txt") and len(paths) == 1:
        target = Target.parse(f"{paths[0].resolve().parent.name}/{paths[0].stem}")
        if target and target.rules:  # it holds only what differs from its neighbour
            return Store.for_reports(paths[0].resolve().parents[1]).read(target), True
        return expect_file.read(paths[0]).verdicts, True
    run = run_log.merge(paths)
    return run.verdicts, run.existing_ops is not None


ALL = [table, diff]
