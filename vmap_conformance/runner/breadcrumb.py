"""What a child process is about to run, in memory that its parent can read after a crash."""

import ctypes
from collections.abc import Collection
from typing import Any

from vmap_conformance.samples.crash_reporter import CrashReporter

_SIZE = 2048


class _Note(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_uint64),
        ("is_probe", ctypes.c_bool),
        ("text", ctypes.c_char * _SIZE),
    )


class Breadcrumb(CrashReporter):
    def __init__(self, context: Any) -> None:
        """`context` is the multiprocessing context that will start the child."""
        self._note = context.RawValue(_Note)
        self.deadly_probes: Collection[str] = ()
        self.last_probe = ""  # that was made; only the child knows

    @property
    def text(self) -> str:
        return self._note.text.decode(errors="replace")

    @property
    def is_probe(self) -> bool:
        return self._note.is_probe

    @property
    def count(self) -> int:
        """Of the announcements so far."""
        return self._note.count

    def announce(self, text: str) -> None:
        self._note.count += 1
        self._note.is_probe, self._note.text = False, text.encode()[: _SIZE - 1]

    def announce_probe(self, label: str) -> bool:
        self.announce(f"trying out {label}")
        self._note.is_probe = True
        if (text := self.text) in self.deadly_probes:
            return False
        self.last_probe = text
        return True
