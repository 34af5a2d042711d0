"""Output to a pipe whose reader may leave early, as `head` does."""

import io
from pathlib import Path
from typing import Any, TextIO


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return memoryview(data).nbytes


def open_pipe(file: int | Path, closefd: bool = True, **text_options: Any) -> TextIO:
    """Once the reader has left, what is written is dropped, and the command still finishes."""
    return io.TextIOWrapper(io.BufferedWriter(_Pipe(file, "w", closefd)), **text_options)
