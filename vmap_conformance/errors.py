"""The two ways a run fails without giving a verdict."""

from collections.abc import Iterable
from difflib import get_close_matches
from traceback import format_exception
from typing import Any


class UsageError(ValueError):
    """Bad input. The message is one line that names the cause."""

    exit_status = 2


class HarnessError(RuntimeError):
    """A fault of the harness itself. It stops the run and is never recorded as a result."""

    exit_status = 3


def as_record(error: BaseException) -> dict[str, Any]:
    """In builtin types, which alone can travel from an xdist worker to its controller."""
    if not isinstance(error, UsageError | HarnessError):
        error = HarnessError(f"a failure of the harness:\n{''.join(format_exception(error))}")
    return {"exit_status": error.exit_status, "cause": str(error)}


def from_record(record: dict[str, Any]) -> UsageError | HarnessError:
    kind = UsageError if record["exit_status"] == UsageError.exit_status else HarnessError
    return kind(record["cause"])


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with its near matches."""
    names = sorted(known)
    near = get_close_matches(name.lower(), names, n=3)
    near += [n for n in names if n.endswith(f".{name}") and n not in near][:3]
    if near:
        return UsageError(f"unknown {kind} {name!r}; did you mean {', '.join(near)}?")
    choices = f"; choose from {', '.join(names)}" if 0 < len(names) <= 20 else ""
    return UsageError(f"unknown {kind} {name!r}{choices}")


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= limit else text[: limit - 3] + "..."
