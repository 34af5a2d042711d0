"""Notices when vmap falls back to a loop, for an op that has no batching rule."""

import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vmap_conformance._torch.private import private

_WARNING = re.compile(r"not yet implemented the (?:nested )?batching rule for (\w+::\w+(?:\.\w+)?)")
_STDERR = 2


def fallbacks_named_in(text: str) -> list[str]:
    return _WARNING.findall(text)


def enable_fallback_warnings() -> None:
    """They are on unless someone switched them off, and torch has no getter to restore from."""
    private("torch._C", "_functorch._set_vmap_fallback_warning_enabled")(True)


@contextmanager
def watching_fallbacks() -> Iterator[Callable[[], set[str]]]:
    """Yields a function that returns the overloads that fell back since it was last called.

    It silences all warnings and stderr, since an op called through `torch.ops` warns there.
    """
    enable_fallback_warnings()
    with warnings.catch_warnings(record=True) as caught, captured_stderr() as take_stderr:
        warnings.simplefilter("always")

        def take() -> set[str]:
            text = take_stderr() + "".join(str(warning.message) for warning in caught)
            caught.clear()
            return set(fallbacks_named_in(text))

        yield take


@contextmanager
def captured_stderr() -> Iterator[Callable[[], str]]:
    """Yields a function that returns what C++ has written to stderr since it was last called."""
    with tempfile.TemporaryFile(buffering=0) as capture:

        def take() -> str:
            if not capture.tell():
                return ""
            capture.seek(0)
            text = capture.read().decode(errors="replace")
            capture.seek(0)
            capture.truncate()
            return text

        sys.stderr.flush()
        saved = os.dup(_STDERR)
        os.dup2(capture.fileno(), _STDERR)
        try:
            yield take
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)
