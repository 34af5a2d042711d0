"""What findings and refusals have in common."""

from msgspec import Struct


class KnownIssue(Struct, kw_only=True, eq=False):
    """Something that torch is known to get wrong or to refuse.

    Each text is a sentence or two on one line, in which backticks mark code.
    """

    id: str  # if results have a reason code for the issue, this is that code
    summary: str
    workaround: str = ""

    @property
    def explanation(self) -> str:
        return f"{self.summary} {self.workaround}".strip()

    def is_quoted_in(self, text: str) -> bool:
        """Whether the text, such as a pasted traceback, holds an error that this issue raises."""
        raise NotImplementedError


def as_clause(sentence: str) -> str:
    """`wrap it` for `Wrap it.`, to follow a label in a report."""
    return sentence[:1].lower() + sentence[1:].removesuffix(".")
