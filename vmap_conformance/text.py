"""Small helpers for text that people read."""

from collections.abc import Mapping, Sequence
from textwrap import fill


def printable(text: str) -> str:
    """Escapes what a terminal would take for a command."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str], at_most: int | None = None) -> str:
    """Such as `a, b and c`, or `a, b and 5 more`."""
    if at_most is not None and len(words) > at_most + 1:
        words = [*words[:at_most], f"{len(words) - at_most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def filled(text: str, width: int = 100, hanging: str = "") -> str:
    """Wrapped at spaces only, so that names and addresses stay whole."""
    return fill(
        text, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )


def excused_text(counts: Mapping[str, int]) -> str:
    """Such as `(excused: 3 not-smooth, 1 residue)`."""
    listed = ", ".join(f"{count} {code}" for code, count in counts.items())
    return f"(excused: {listed})" if counts else ""
