"""Notes that people keep beside the expect files. `update` never touches them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from vmap_conformance.errors import UsageError
from vmap_conformance.results.check_names import matching
from vmap_conformance.results.result import Key
from vmap_conformance.results.stanzas import read_lines

NOTES_FILE = "notes.txt"


@dataclass(frozen=True)
class Notes:
    by_op: dict[str, dict[str, str]]  # ops in lower case

    def on_op(self, op: str) -> dict[str, str]:
        """The notes on an op, by check."""
        return self.by_op.get(op.lower(), {})

    def about(self, key: Key) -> str:
        return self.on_op(key.op).get(key.check, "")


def read_notes(folders: Sequence[Path]) -> Notes:
    """From the first folder that has notes.

    The file has stanzas of `[op op ...]` followed by `check check ...: text`. Checks may be globs.
    """
    path = next((folder / NOTES_FILE for folder in folders if (folder / NOTES_FILE).exists()), None)
    notes: dict[str, dict[str, str]] = {}
    for line in read_lines(path, trailing_comments=False) if path else ():
        patterns, _, text = line.text.partition(":")
        if line.heading is None or not patterns.split() or not text.strip():
            raise line.error(f"expected `checks: note` under an [op], found {line.text[:60]!r}")
        for pattern in patterns.lower().split():
            try:
                checks = matching(pattern)
            except UsageError as cause:
                raise line.error(cause) from None
            for op, check in product(line.heading.lower().split(), checks):
                if notes.setdefault(op, {}).setdefault(check, text.strip()) != text.strip():
                    raise line.error(f"duplicate note for {check} of {op}")
    return Notes(notes)
