"""What findings, refusals and pitfalls have in common."""

from msgspec import Struct

THE_RULES = "Or change nothing, and run it inside `with batch_rules.enabled():`."
OUR_VMAP = "Or call `batch_rules.vmap` in place of `torch.vmap`, which loops where it must."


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


class Obstacle(KnownIssue, kw_only=True):
    """An error with a remedy. tests/knowledge/test_remedies.py follows each of them."""

    with_rules: str = ""  # how batch_rules gets around it, if it does

    @property
    def is_lifted_by_the_rules(self) -> bool:
        return self.with_rules == THE_RULES

    @property
    def advice(self) -> str:
        return f"{self.explanation} {self.with_rules}".strip()


def as_clause(sentence: str) -> str:
    """`wrap it` for `Wrap it.`, to follow a label in a report."""
    return sentence[:1].lower() + sentence[1:].removesuffix(".")
