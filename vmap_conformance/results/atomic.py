"""Writing files so that no failure leaves half of one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vmap_conformance.errors import UsageError
from vmap_conformance.results.pipes import open_pipe

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr)|/(?:dev|proc/self)/fd/(\d+)")
_STANDARD = {"stdout": 1, "stderr": 2}


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Turns an OSError into a UsageError that names the file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {what}: {error.strerror}") from None


def open_stream(path: Path) -> TextIO | None:
    """Opens a pipe, a device or /dev/fd/N, which cannot be replaced. None for a regular file."""
    with writing(path):
        if named := _DESCRIPTOR.fullmatch(str(path)):
            descriptor = _STANDARD.get(named[1]) or int(named[2])
            return open_pipe(os.dup(descriptor), encoding="utf-8", newline="")
        if path.exists() and not path.is_file():
            return open_pipe(path, encoding="utf-8", newline="")
    return None


def write_atomically(path: Path, text: str) -> None:
    with writing(path):
        if stream := open_stream(path):
            with stream:
                stream.write(text)
        else:
            _replace(path.resolve(), text)


def _replace(path: Path, text: str) -> None:
    draft = _draft_of(path)
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Lets a sweep fail before its work rather than after. Missing folders may be made later."""
    with writing(path):
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.is_file():
            path.open("a").close()
        elif not path.exists():
            first_new = next(p for p in (path, *path.absolute().parents) if p.parent.exists())
            _draft_of(first_new).touch()
            _draft_of(first_new).unlink()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.tmp")
