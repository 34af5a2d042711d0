"""Counts the fallbacks of a running program, and lets its other warnings through."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vmap_conformance._torch.fallbacks import (
    captured_stderr,
    enable_fallback_warnings,
    fallbacks_named_in,
)


@contextmanager
def counting_fallbacks(count: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Yields a function that also counts the warnings on stderr, where `torch.ops` puts them."""
    other_stderr: list[str] = []

    def is_counted(text: str) -> bool:
        overloads = fallbacks_named_in(text)
        for overload in overloads:
            count(overload)
        return bool(overloads)

    def on_warning(message: Any, *args: Any, **kwargs: Any) -> None:
        if not is_counted(str(message)):
            show(message, *args, **kwargs)

    def read_stderr() -> None:
        other_stderr.extend(x for x in take().splitlines(keepends=True) if not is_counted(x))

    enable_fallback_warnings()
    try:
        with warnings.catch_warnings(), captured_stderr() as take:
            warnings.filterwarnings("always", "There is a performance drop")
            show, warnings.showwarning = warnings.showwarning, on_warning
            try:
                yield read_stderr
            finally:
                read_stderr()
    finally:
        sys.stderr.write("".join(other_stderr))
