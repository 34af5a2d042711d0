"""A disagreement between a transform and an oracle, as the excuses get to see it."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.checks.case import Case, Trial
from vmap_conformance.judge.answer import Answer, ask_transform
from vmap_conformance.judge.compare import entries, is_exact
from vmap_conformance.judge.references import References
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

    @property
    def case(self) -> Case:
        return self.trial.case

    @property
    def sample(self) -> Sample:
        return self.trial.case.sample

    @cached_property
    def got(self) -> Tensor:
        return entries(self.answer.value)

    @cached_property
    def want(self) -> Tensor:
        return entries(self.wanted)

    @cached_property
    def gap(self) -> Tensor:
        """Infinite where a side is NaN; at least 1 for integers, which float64 may merge."""
        gap = (self.got - self.want).abs().nan_to_num(torch.inf, torch.inf)
        return torch.where(is_exact(self.wanted), gap.clamp(min=1), gap)

    @cached_property
    def got_in_other_precision(self) -> Tensor | None:
        inputs = self.references.inputs_in_other_precision
        return ask_transform(self.trial, inputs).entries_like(self.got)
