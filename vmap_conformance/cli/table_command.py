"""`table`, which reads expect files and imports no torch."""

from pathlib import Path

import click

from vmap_conformance.cli.parameters import (
    deliver,
    expected_option,
    output_options,
)
from vmap_conformance.reports import data_formats, page
from vmap_conformance.reports import table as table_report
from vmap_conformance.results.store import Store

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
@click.option(
    "--target", "targets", metavar="A,B", help="Such as torch-2.13, newest or '*/cpu-int64'."
)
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
