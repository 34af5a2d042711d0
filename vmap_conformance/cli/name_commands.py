"""`lookup`, and the command that writes the index of names."""

import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from vmap_conformance.cli.parameters import FILE, expected_option
from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.knowledge.names import shipped_index
from vmap_conformance.knowledge.selection import select_ops
from vmap_conformance.reports.lookup import Lookup
from vmap_conformance.reports.setting import Setting
from vmap_conformance.results.atomic import write_atomically
from vmap_conformance.results.options import Options
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import DTYPES, installed_torch, minor_version
from vmap_conformance.text import filled, printable


@click.command()
@click.argument("words", metavar="NAME", nargs=-1)
@click.option("--torch", "release", metavar="2.N", help="Default: the installed release.")
@click.option("--dtype", metavar="DTYPE", help="Default: every recorded dtype.")
@click.option("--device", metavar="DEVICE", help="Default: every recorded device.")
@click.option("--rules", is_flag=True, help="Answer for torch with batch_rules on.")
@click.option("--all", "shows_all", is_flag=True, help="List every corner case.")
@expected_option
def lookup(
    words: Sequence[str],
    release: str | None,
    dtype: str | None,
    device: str | None,
    rules: bool,
    shows_all: bool,
    expected: str | None,
) -> None:
    """Is an op safe under vmap and the derivatives, when is it not, and what to do.

    NAME is a function (F.grid_sample), a method, an operator, a module (nn.LSTM), an overload
    (aten::lstm.input), a topic (checkpoint), a finding's id, or a pasted warning or traceback,
    which may also be piped in.
    A word of the answer, such as vmap_strides or lane, is explained.
    """
    is_piped = not words and not sys.stdin.isatty()
    question = sys.stdin.buffer.read().decode(errors="replace") if is_piped else " ".join(words)
    if not question.strip():
        raise UsageError("give a name, such as `vmap-conformance lookup F.grid_sample`")
    store = Store.for_reports(expected) if expected else Store.locate(None)
    setting = Setting(_release(release), _dtype(dtype), _device(device), rules)
    for line in Lookup(store, setting, shows_all).answer(question):
        click.echo(_fitted(line))


def _release(given: str | None) -> str | None:
    if given is None:
        with suppress(UsageError):  # a question needs no torch
            return minor_version(installed_torch())
        return None
    if match := re.match(r"(?:torch-)?(\d+\.\d+)", given):
        return match[1]
    raise UsageError(f"--torch takes a release such as 2.14, not {given!r}")


def _dtype(given: str | None) -> str | None:
    name = given and given.lower().removeprefix("torch.")
    if name is None or name in DTYPES:
        return name
    raise unknown("dtype", name[:60], DTYPES)


def _device(given: str | None) -> str | None:
    if given is None:
        return None
    if match := re.fullmatch(r"([a-z]\w*)(?::\d+)?", given.lower()):
        return match[1]
    raise UsageError(f"--device takes a device such as cpu or cuda, not {given[:60]!r}")


def _fitted(line: str) -> str:
    """Wrapped for a terminal, and left whole for a pipe. A tab marks a line of code."""
    if line.startswith("\t") or not sys.stdout.isatty():
        return printable(line.removeprefix("\t"))
    width = min(shutil.get_terminal_size().columns, 110)
    hanging = "    " if line.startswith(" ") else "  "
    return filled(printable(line), width, hanging)


@click.command()
@click.option("--ops", metavar="A,B", help="Run only these, and the ops that the index lacks.")
@click.option("--add", "only_adds", is_flag=True, help="Only add the ops that the index lacks.")
@click.option("-o", "--output", type=FILE, required=True, help="Write this file.")
def index(ops: str | None, only_adds: bool, output: Path) -> None:
    """Make the index of names, by running every op of the installed torch.

    The ops that only other recorded releases have keep their entries.
    """
    from vmap_conformance.reach.name_index import build_index
    from vmap_conformance.runner.session import Session

    if ops and only_adds:
        raise UsageError("give only one of --ops and --add")
    session, earlier = Session(Options()), shipped_index()
    chosen = set() if only_adds else set(select_ops(list(session.catalog), ops))
    to_run = [op for op in session.catalog if op in chosen or op not in earlier.ops]
    made = build_index(session, to_run, earlier.ops, lambda text: click.echo(text, err=True))
    if only_adds:
        made = replace(earlier, ops={**made.ops, **earlier.ops})
    else:
        store = Store(SHIPPED)
        recorded = set().union(*store.grids(store.targets()).values())
        kept = {op: names for op, names in earlier.ops.items() if op in recorded}
        made = replace(made, ops={**kept, **made.ops})
    write_atomically(output, made.to_json())
