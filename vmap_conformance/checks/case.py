"""A case, and the trial that a check builds from it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from vmap_conformance.batching.layout import Layout
from vmap_conformance.checks.forms import Fn, padded
from vmap_conformance.ops.pool import Pool
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.sample import Sample

# A transform or a reference with its options bound, so that a repro script can spell it out.
Form = partial[Fn]


@dataclass(frozen=True)
class Case:
    sample: Sample
    layouts: tuple[Layout, ...] = ()  # outermost first
    wrt: tuple[int, ...] = ()
    projected: bool = False  # differentiate along a few random directions only
    shared_vectors: bool = False  # one tangent or cotangent for all lanes
    autocast: bool = False
    randomness: str | None = None

    def __str__(self) -> str:
        parts = [f"{self.sample.call_text} ({self.sample.label})", *map(str, self.layouts)]
        parts += [f"by tensors {list(self.wrt)}"] * bool(self.wrt)
        parts += ["projected"] * self.projected
        parts += ["one vector for all lanes"] * self.shared_vectors
        parts += ["under autocast"] * self.autocast
        parts += [f"randomness={self.randomness}"] * bool(self.randomness)
        return "; ".join(parts)

    @property
    def has_same_lanes(self) -> bool:
        batched = [i for layout in self.layouts for i in layout.batched]
        return bool(batched) and not any(self.sample.varies[i] for i in batched)

    @property
    def as_a_loop_sees_it(self) -> Hashable:
        """A loop copies each lane out of the batch, so where the lanes lay is nothing to it."""
        levels = tuple((level.batched, level.size, level.out_dim) for level in self.layouts)
        return levels, self.wrt, self.shared_vectors, self.autocast


class Step(NamedTuple):
    """One layer of a composition, in each of its forms. None leaves the layer out."""

    real: Form | None
    reference: Form | None
    numeric: Callable[[float], Form] | None = None  # given a step size; else the reference

    @classmethod
    def shared(cls, form: Fn, **options: object) -> "Step":
        """Plumbing that both sides need alike."""
        return cls(partial(form, **options), partial(form, **options))


class Promise(Enum):
    EQUALS = auto()  # equals the reference, where that returns
    MIRRORS = auto()  # the same, and raises where the reference raises
    REJECTS = auto()  # raises where the reference raises; nothing else is asked
    REFUSES = auto()  # raises, because lanes would otherwise get what the loop does not give
    DERIVATIVE = auto()  # equals the true derivative, even where autograd does not
    DISTRIBUTION = auto()  # draws independent lanes from the reference's distribution


@dataclass(frozen=True)
class Trial:
    case: Case
    steps: Sequence[Step]  # outermost first
    inputs: Sequence[Tensor]
    precision: torch.dtype
    promise: Promise = Promise.EQUALS
    order: int = 0  # of the derivative
    uses_forward_mode: bool = False
    shared_as: Hashable = None  # trials with one key have the same references
    loop_key: Hashable = None  # a sample's trials with one key have the same plain reference

    def real_forms(self) -> list[Form]:
        return [step.real for step in self.steps if step.real]

    def reference_forms(self) -> list[Form]:
        return [step.reference for step in self.steps if step.reference]

    def numeric_forms(self, step_size: float) -> list[Form]:
        forms = (s.numeric(step_size) if s.numeric else s.reference for s in self.steps)
        return [form for form in forms if form]

    @property
    def has_numeric_form(self) -> bool:
        return any(step.numeric for step in self.steps)

    def run(self, forms: Sequence[Form], inputs: Sequence[Tensor] | None = None) -> object:
        fn: Fn = self.case.sample
        for form in reversed(forms):
            fn = form(fn)
        return fn(*(self.inputs if inputs is None else inputs))


class Setting(NamedTuple):
    api: ModuleType  # torch.func, or functorch
    seed: int


@dataclass(frozen=True)
class Check:
    cases: Callable[[Pool], Iterable[Case]]
    build: Callable[[Case, Setting], Trial]
    if_no_cases: str = "nothing-comparable"  # the reason for `untested`

    def trial(self, case: Case, setting: Setting) -> Trial:
        trial = self.build(case, setting)
        if Trait.READS_PAST_ITS_INPUT in case.sample.op.traits:
            return replace(trial, steps=[Step.shared(padded), *trial.steps])
        return trial
