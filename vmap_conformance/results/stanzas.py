"""The syntax that expect files and notes share: `[heading]` lines, each followed by its entries."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vmap_conformance.errors import UsageError

MAX_BYTES = 16 * 2**20
_CONFLICT_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")


class Line(NamedTuple):
    path: Path
    number: int
    heading: str | None  # None above the first heading
    text: str

    def error(self, cause: object) -> UsageError:
        return UsageError(f"{self.path}:{self.number}: {cause}")


def read_lines(path: Path, trailing_comments: bool = True) -> Iterator[Line]:
    return split_lines(path, read_text(path), trailing_comments)


def split_lines(path: Path, content: str, trailing_comments: bool = True) -> Iterator[Line]:
    """Every entry, with its white space folded. `path` is for error messages."""
    _require_size(path, len(content), MAX_BYTES)
    heading = None
    headings: dict[str, int] = {}
    for number, raw in enumerate(content.split("\n"), start=1):
        if trailing_comments or raw.lstrip().startswith("["):
            raw = raw.partition(" #")[0]
        text = " ".join(raw.split())
        if not text or text[0] == "#":
            continue
        line = Line(path, number, heading, text)
        if text.startswith(_CONFLICT_MARKERS):
            raise line.error("unresolved merge conflict")
        if text[0] != "[":
            yield line
            continue
        heading = text[1:-1].strip()
        if not text.endswith("]") or not heading:
            raise line.error(f"expected a heading such as [add], found {text[:60]!r}")
        if headings.setdefault(heading, number) != number:
            raise line.error(f"duplicate [{heading}], first on line {headings[heading]}")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    _require_size(path, len(data), max_bytes)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{number}: not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\t", " ")


def _require_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise UsageError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")
