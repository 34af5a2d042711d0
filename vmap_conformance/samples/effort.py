"""How many cases to run. The pool, the case generators and the evaluator all ask one `Effort`."""

from dataclasses import dataclass

# Work is counted as in `runner.budget`.
SMALL_WORK = 600_000
_WORK_OF_A_FEW_OPS = 50_000


@dataclass(frozen=True)
class Effort:
    """The default is that of an ordinary sweep, which gives each check a varied selection."""

    exhaustive: bool = False  # every sample in every layout, in place of a selection
    seeds: int = 1
    only_sample: str = ""  # if set, use just the op's sample with this key, and its mutants
    budget: float | None = None  # that of `check`, as a multiple of the usual one
    work: int = 0  # of one call of the op; measured only if there is a budget

    @classmethod
    def for_pin(cls, key: str) -> "Effort":
        """All cases of the op's sample from which the pinned one is made."""
        return cls(exhaustive=True, only_sample=key.partition("/")[0])

    def limit(self, count: int) -> int | None:
        """The end of a slice that takes `count` items, or all of them in an exhaustive run."""
        return None if self.exhaustive else count

    def sources(self, count: int) -> int:
        """How many samples to mutate, where an ordinary sweep mutates `count`."""
        return 3 * count if self.exhaustive else count

    @property
    def has_budget(self) -> bool:
        return self.budget is not None

    @property
    def is_rationed(self) -> bool:
        """Whether the function is so large that the budget limits its samples and cases."""
        return self.work > SMALL_WORK

    @property
    def stops_at_wrong(self) -> bool:
        """No status is worse than `wrong`, and confirming each one takes hundreds of calls."""
        return self.work > _WORK_OF_A_FEW_OPS


STANDARD = Effort()
THOROUGH = Effort(exhaustive=True, seeds=2)
