"""Notes that people keep beside the expect files. `update` never touches them."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vmap_conformance.errors import unknown
from vmap_conformance.records.result import CHECK_NAMES, Key
from vmap_conformance.records.stanzas import read_lines

FILE_NAME = "notes.txt"


@dataclass(frozen=True)
class Notes:
    by_key: dict[Key, str]  # ops in lower case

    def about(self, key: Key) -> str:
        return self.by_key.get(Key(key.op.lower(), key.check), "")


def read_notes(folder: Path) -> Notes:
    """Reads stanzas of `[op op ...]` followed by `check check ...: text`. Checks may be globs."""
    path = folder / FILE_NAME
    notes: dict[Key, str] = {}
    for line in read_lines(path, trailing_comments=False) if path.exists() else ():
        patterns, _, text = line.text.partition(":")
        if line.heading is None or not patterns.split() or not text.strip():
            raise line.error(f"expected `checks: note` under an [op], found {line.text[:60]!r}")
        for pattern in patterns.lower().split():
            checks = [check for check in CHECK_NAMES if fnmatchcase(check, pattern)]
            if not checks:
                raise line.error(unknown("check", pattern[:60], CHECK_NAMES))
            for key in (Key(op, c) for op in line.heading.lower().split() for c in checks):
                if notes.setdefault(key, text.strip()) != text.strip():
                    raise line.error(f"duplicate note for {key.check} of {key.op}")
    return Notes(notes)
