"""Puts generated text into the marked region of a document."""

from pathlib import Path

from vmap_conformance.errors import UsageError
from vmap_conformance.results.atomic import write_atomically

START = "<!-- vmap-conformance:start -->"
END = "<!-- vmap-conformance:end -->"


def fill_region(path: Path, text: str) -> None:
    try:
        document = path.read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    before, _, rest = document.partition(START)
    if (document.count(START), document.count(END), rest.count(END)) != (1, 1, 1):
        raise UsageError(f"{path} must hold {START} and then {END}, once each")
    region = f"{START}\n{text}{END}".replace("\n", "\r\n" if "\r\n" in document else "\n")
    write_atomically(path, before + region + rest.partition(END)[2])
