"""`conformance_suite`: the plugin turns its result into one test per op and check."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any


@dataclass(frozen=True)
class Suite:
    ops: tuple[Any, ...] | None = None  # None for torch's own
    expected: str | PathLike[str] | None = None

    def __iter__(self) -> Iterator[Any]:
        """The ops, so that `--db` can name a suite as well as a list."""
        return iter(self.ops or ())


def conformance_suite(ops: Iterable[Any], expected: str | PathLike[str] = "expected") -> Suite:
    """One test per op and check. Assign the result to a name in a test file.

    `ops` holds torch OpInfos or (name, function, sample function) entries. A sample function takes
    no arguments, draws with torch's RNG, and returns the arguments of one call or yields those of
    several. `expected` is the folder of the expect files, relative to pytest's rootdir.
    """
    return Suite(tuple(ops), expected)
