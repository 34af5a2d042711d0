"""A small run of `python -m benchmarks.judge`."""

import pytest

from benchmarks.judge import measure


@pytest.mark.parametrize("first_seed", [0, 10, 20, 30])
def test_right_programs_pass_and_planted_faults_are_found(first_seed):
    mistakes = []
    counts = measure(range(first_seed, first_seed + 10), mistakes.append)
    assert counts["check", "right"] and counts["check", "fault"] and counts["audit", "right"]
    assert mistakes == []
