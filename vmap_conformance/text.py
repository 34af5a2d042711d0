"""Small helpers for text that people read."""

from collections.abc import Mapping


def printable(text: str) -> str:
    """Escapes what a terminal would take for a command."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def excused_text(counts: Mapping[str, int]) -> str:
    """Such as `(excused: 3 not-smooth, 1 residue)`."""
    listed = ", ".join(f"{count} {code}" for code, count in counts.items())
    return f"(excused: {listed})" if counts else ""
