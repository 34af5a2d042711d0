"""A disagreement between a transform and an oracle, as the excuses get to see it."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.checks.case import Case, Trial
from vmap_conformance.judge.answer import Answer
from vmap_conformance.judge.compare import entries
from vmap_conformance.judge.estimate import Estimate
from vmap_conformance.judge.references import References
from vmap_conformance.judge.rounding import Rounding
from vmap_conformance.samples.sample import Sample


class About(Flag):
    RAISING = auto()  # the transform raised
    RETURNING = auto()  # it returned, though it should refuse
    SHAPE = auto()
    REFERENCE = auto()  # entries differ from the loop's or plain autograd's
    DIFFERENCES = auto()  # entries differ from finite differences


@dataclass
class Dispute:
    about: About
    trial: Trial
    references: References
    answer: Answer  # the transform's
    wanted: Any = None  # the oracle's value
    open: Tensor = torch.tensor([True])  # noqa: RUF009  (the entries not yet excused)
    # Only where values differ:
    estimate: Estimate = Estimate(torch.zeros(0), torch.zeros(0))  # noqa: RUF009
    rounding: Rounding | None = None

    @property
    def case(self) -> Case:
        return self.trial.case

    @property
    def sample(self) -> Sample:
        return self.trial.case.sample

    @cached_property
    def got(self) -> Tensor:
        return entries(self.answer.value)

    def equals(self, other: Answer) -> Tensor | bool:
        """Where the transform has the value of another answer, to a few ulps."""
        values = other.entries_like(self.got)
        if values is None or self.rounding is None:
            return False
        return ~Estimate(values, self.rounding.least(other.value)).contradicts(self.got)
