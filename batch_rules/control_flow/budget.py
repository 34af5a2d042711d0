"""Decides when splitting has stopped paying.

Costs are estimated from the calls that a run makes, and never timed, so that the same input always
runs in the same groups and so gives the same bits. They are in rough microseconds of one core.
"""

from dataclasses import dataclass

_PLAIN_CALL = 3.0
_VECTORISED_CALL = 15.0
_ENTRY = 0.002
_STARTING_A_RUN = 300.0
# What may be spent beyond the loop's cost: a share of that, and enough for a small batch to split.
_SHARE_OF_THE_LOOP = 0.5
_ALLOWANCE = 3000.0


@dataclass
class Work:
    """What one lane of a run has done."""

    calls: int = 0
    entries: int = 0

    def in_a_loop(self, lanes: int) -> float:
        return lanes * (max(self.calls, 1) * _PLAIN_CALL + self.entries * _ENTRY)

    def vectorised(self, lanes: int) -> float:
        return _STARTING_A_RUN + self.calls * _VECTORISED_CALL + lanes * self.entries * _ENTRY


class Budget:
    def __init__(self, size: int) -> None:
        self._size = size
        self._longest = Work()
        self._wasted = 0.0
        self._is_measured = False

    def charge(self, work: Work, lanes: int, is_finished: bool) -> None:
        self._longest = max(self._longest, work, key=lambda each: each.in_a_loop(1))
        self._wasted += work.vectorised(lanes) - (work.in_a_loop(lanes) if is_finished else 0)
        self._is_measured |= is_finished

    def allows(self, lanes: int) -> bool:
        """Whether a run of so many lanes is affordable even if it is abandoned at its very end."""
        limit = _SHARE_OF_THE_LOOP * self._longest.in_a_loop(self._size) + _ALLOWANCE
        return self._wasted + self._longest.vectorised(lanes) <= limit

    def is_worth_measuring(self) -> bool:
        """True at most once. Runs that stop early make the loop look cheaper than it is."""
        was_measured, self._is_measured = self._is_measured, True
        return not was_measured
