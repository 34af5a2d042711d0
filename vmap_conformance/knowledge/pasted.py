"""Reads a pasted warning or error for the names in it."""

import re
from collections.abc import Iterator

# Where torch's messages name an op, the surest first. The page applies these too: keep them valid
# in JavaScript.
NAME_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<![\w:])(?!(?:at|c10|std|torch)::)(\w+::\w+(?:\.\w+)?)",
        r"\b((?:torch\.ops\.)?aten\.\w+(?:\.\w+)?)",
        r"(?:forward AD with|derivative for|The function) '?(\w+)",
        r"vmap: (\w+)\(self",
        r"\b([a-z0-9]+Backward\d+)",
        # The exception's class is no name, though it is a reason code.
        r"(?:vmap-ing|vmap over|Error:|^) ?(?![\w.]*Error:)((?:\w+\.)*\w+)(?:\(\))?[:,]",
        r"\b((?:torch|F|nn|_VF)(?:\.\w+)+)",
    )
]


def unwrapped(text: str) -> str:
    """On one line, without the colours of a terminal."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())


def names_in(text: str) -> Iterator[list[str]]:
    """Candidates in groups, of which the first with a known name should count."""
    for pattern in NAME_PATTERNS:
        yield list(dict.fromkeys(pattern.findall(text)))


def is_fallback_warning(text: str) -> bool:
    return "not yet implemented the batching rule" in text.lower()
