"""The reasons to abandon a run."""

from collections.abc import Hashable, Sequence

from batch_rules.control_flow.buffers import Kind


class Stop(BaseException):
    """Not an Exception, so that the function cannot take it for an error of its own."""


class Split(Stop):
    """The lanes disagree on a value. Those with equal keys can run together."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        super().__init__()
        self._keys = keys

    def groups(self, lanes: Sequence[int]) -> list[list[int]]:
        by_key: dict[Hashable, list[int]] = {}
        for lane, key in zip(lanes, self._keys):
            by_key.setdefault(key, []).append(lane)
        return list(by_key.values())


class OuterSplit(Stop):
    """The lanes of an enclosing `torch.vmap`, at this level, disagree."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level


class Apart(Stop):
    """The lanes of this group must run one by one."""


class Refused(Apart):
    """The same, because torch could not batch a call, which the user should hear of."""

    def __init__(self, reason: str, filename: str, line: int) -> None:
        super().__init__()
        self.reason, self.filename, self.line = reason, filename, line


class NeedsLanes(Stop):
    """Batched data was written to a tensor of this kind, which has no lanes."""

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.kind = kind


class InOrder(Stop):
    """One lane may see what another writes, so the whole batch must run as the loop does."""


class NeedsCopies(Stop):
    """The next write to an argument could not be undone."""
