"""Decides when splitting has stopped paying.

Costs are estimated from the calls that a run makes, and never timed, so that the same input always
runs in the same groups and so gives the same bits. They are in rough microseconds of one core.
"""

from dataclasses import dataclass

_PLAIN_CALL = 3.0
_VECTORISED_CALL = 15.0
_READ = 40.0
_READ_OF_A_LANE = 0.5
_ENTRY = 0.002
_STARTING_A_RUN = 300.0
# What may be spent beyond the loop's cost: a share of that, or enough for a small batch to split.
_SHARE_OF_THE_LOOP = 0.4
_ALLOWANCE = 6000.0
_SMALL_BATCH = 128  # in a larger one, a group is tried only if it has a chance to pay


@dataclass
class Work:
    """What one lane of a run has done."""

    calls: int = 0
    reads: int = 0
    entries: int = 0

    def in_a_loop(self, lanes: int) -> float:
        return lanes * ((1 + self.calls) * _PLAIN_CALL + self.entries * _ENTRY)

    def vectorised(self, lanes: int) -> float:
        fixed = _STARTING_A_RUN + self.calls * _VECTORISED_CALL + self.reads * _READ
        return fixed + lanes * (self.entries * _ENTRY + self.reads * _READ_OF_A_LANE)


class Budget:
    def __init__(self, size: int) -> None:
        self._size = size
        self._longest = Work()
        self._at_risk = Work()  # the most that a run has done before a value could split it
        self._wasted = 0.0
        self._is_measured = False

    def charge(self, work: Work, until_last_read: Work, lanes: int, is_finished: bool) -> None:
        self._longest = _longer(self._longest, work)
        self._at_risk = _longer(self._at_risk, until_last_read if is_finished else work)
        self._wasted += work.vectorised(lanes) - (work.in_a_loop(lanes) if is_finished else 0)
        self._is_measured |= is_finished

    def allows(self, lanes: int) -> bool:
        """Whether a run of so many lanes is affordable even if it is abandoned in its turn."""
        work = self._longest
        if self._size > _SMALL_BATCH and work.vectorised(lanes) > 2 * work.in_a_loop(lanes):
            return False
        limit = max(_SHARE_OF_THE_LOOP * work.in_a_loop(self._size), _ALLOWANCE)
        return self._wasted + self._at_risk.vectorised(lanes) <= limit

    def is_worth_measuring(self) -> bool:
        """True at most once. Runs that stop early make the loop look cheaper than it is."""
        was_measured, self._is_measured = self._is_measured, True
        return not was_measured


def _longer(one: Work, other: Work) -> Work:
    return one if one.in_a_loop(1) >= other.in_a_loop(1) else other
