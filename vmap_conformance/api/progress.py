"""Shows on a terminal how far `check` has come."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

# Called with the number of checks that are done, and what is running now.
Show = Callable[[int, str], None]


@contextmanager
def showing_progress(title: str, checks: int) -> Iterator[Show]:
    terminal = _own_terminal()
    if terminal is None:
        yield lambda done, text: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    progress = Progress(
        *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text),
        console=Console(file=terminal, force_terminal=True),
        auto_refresh=False,  # a thread that draws could hold a lock when blame forks
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    try:
        with progress:
            task = progress.add_task(title, total=checks)
            yield lambda done, text: progress.update(
                task, completed=done, description=f"{title}: {text}", refresh=True
            )
    finally:
        if terminal is not sys.stderr:
            terminal.close()


def _own_terminal() -> TextIO | None:
    """A second way to stderr, since the harness reads the first for torch's warnings."""
    if sys.stderr is None or not sys.stderr.isatty():
        return None
    with suppress(OSError, ValueError):
        return open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding)
    return sys.stderr
