"""A case, and the trial that a check builds from it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.checks.layout import Layout, plain_layout
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import is_inexact, largest
from vmap_conformance.results.run_header import DEFAULT_BACKEND
from vmap_conformance.samples.focus import Focus
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.precision import coarsest
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.special import Special
from vmap_conformance.transforms.forms import Fn, autograd_jacobian, padded
from vmap_conformance.transforms.steps import Form, Step

_MAX_NUMERIC_ORDER = 3  # beyond it, differences of differences have no digits left


@dataclass(frozen=True)
class Case:
    sample: Sample
    layouts: tuple[Layout, ...] = ()  # outermost first
    wrt: tuple[int, ...] = ()
    projected: bool = False  # differentiate along a few random directions only
    shared_vectors: bool = False  # one tangent or cotangent for all lanes
    autocast: bool = False
    randomness: str | None = None
    focus: Focus | None = None
    special: Special | None = None
    strides: str | None = None  # of each lane
    # Its sample is at an end of its dtype's range. There a finite difference may span many jumps,
    # so it can show that plain autograd is wrong, but convicts no transform.
    is_rescaled: bool = False

    def __str__(self) -> str:
        parts = [f"{self.sample.call_text} ({self.sample.label})", *map(str, self.layouts)]
        parts += [f"by tensors {list(self.wrt)}"] * bool(self.wrt)
        parts += ["projected"] * self.projected
        parts += [self.focus.label] if self.focus else []
        parts += [str(self.special)] * bool(self.special)
        parts += [f"{self.strides} lanes"] * bool(self.strides)
        parts += ["one vector for all lanes"] * self.shared_vectors
        parts += ["under autocast"] * self.autocast
        parts += [f"randomness={self.randomness}"] * bool(self.randomness)
        return "; ".join(parts)

    @property
    def lanes_used(self) -> int:
        """How many of the sample's lanes, from the first, it runs."""
        return prod(layout.size for layout in self.layouts)

    @property
    def has_same_lanes(self) -> bool:
        batched = [i for layout in self.layouts for i in layout.batched]
        return bool(batched) and not any(self.sample.varies[i] for i in batched)

    @property
    def is_made_up(self) -> bool:
        """Its input is the harness's idea, so the eager op may crash on it."""
        return bool(self.sample.derivation or self.special or self.strides)

    @property
    def is_plain(self) -> bool:
        """Whether this is the call that a user would write, on the example as it was given."""
        if self.is_made_up or self.focus or self.shared_vectors or self.randomness:
            return False
        is_by_all = self.wrt in ((), self.sample.wrt)
        return is_by_all and all(layout == plain_layout(self.sample) for layout in self.layouts)

    @property
    def batches_an_argument(self) -> bool:
        """Rather than only a module's state, or only tangents."""
        return any(set(layout.batched) - set(self.sample.state) for layout in self.layouts)

    @property
    def shares_a_written_tensor(self) -> bool:
        written = self.sample.eager.mutated
        batching = (layout for layout in self.layouts if layout.batched)
        return any(layout.in_dims[i] is None for layout in batching for i in written)

    @cached_property
    def output_scale(self) -> float:
        """The largest finite magnitude among the op's outputs that are in question."""
        if not self.focus:
            return self.sample.output_scale
        outputs = (y[mask] for y, mask in zip(self.sample.eager.outputs, self.focus.outputs))
        return max((largest(y) for y in outputs if is_inexact(y)), default=0.0)

    @property
    def as_a_loop_sees_it(self) -> Hashable:
        """A loop copies each lane out of the batch, so where the lanes lay is nothing to it."""
        levels = tuple((level.batched, level.size, level.out_dim) for level in self.layouts)
        return levels, self.wrt, self.shared_vectors, self.autocast, self.focus


class Promise(Enum):
    EQUALS = auto()  # equals the reference, where that returns
    MIRRORS = auto()  # the same, and raises where the reference raises
    REJECTS = auto()  # raises where the reference raises; nothing else is asked
    REFUSES = auto()  # raises, because lanes would otherwise get what the loop does not give
    RUNS = auto()  # returns; another case compares its values
    DERIVATIVE = auto()  # equals the true derivative, even where autograd does not
    DISTRIBUTION = auto()  # draws independent lanes from the reference's distribution


@dataclass(frozen=True)
class Trial:
    """A case made ready to run: its inputs, and the layers to put around the op."""

    case: Case
    steps: Sequence[Step]  # outermost first
    inputs: Sequence[Tensor]
    promise: Promise = Promise.EQUALS
    modes: tuple[str, ...] = ()  # "forward" or "reverse" for each derivative, outermost first
    is_jacobian: bool = False  # its answer is a Jacobian of the first order
    compile_step: Step | None = None
    shared_as: Hashable = None  # trials with one key have the same references
    loop_key: Hashable = None  # a sample's trials with one key have the same plain reference
    projection: Callable[[], "Trial"] | None = None  # if it is a whole batch of derivatives

    @property
    def order(self) -> int:
        return len(self.modes)

    @property
    def uses_forward_mode(self) -> bool:
        return "forward" in self.modes

    @property
    def is_plain_backward(self) -> bool:
        functions = [form.func for form in self.real_forms()]
        return self.order == 1 and not self.case.layouts and autograd_jacobian in functions

    @property
    def compiles(self) -> bool:
        return self.compile_step is not None or Trait.COMPILES in self.case.sample.op.traits

    @property
    def numeric_order(self) -> int:
        """How many derivatives, outermost first, are finite differences. Autograd does the rest."""
        return min(self.order, _MAX_NUMERIC_ORDER)

    @cached_property
    def precision(self) -> torch.dtype:
        return coarsest([self.case.sample.precision, *[torch.bfloat16] * self.case.autocast])

    @cached_property
    def jacobian_lines(self) -> tuple[Tensor, Tensor] | None:
        """If the answer is a whole Jacobian: the row and the column of each of its entries."""
        if not self.is_jacobian or self.case.projected:
            return None
        rows = [output.numel() for output in self.case.sample.eager.outputs]
        columns = [self.case.sample.tensors[i].numel() for i in self.case.wrt]
        blocks = [
            torch.cartesian_prod(block_rows, block_columns)
            for block_rows in torch.arange(sum(rows)).split(rows)
            for block_columns in torch.arange(sum(columns)).split(columns)
        ]
        row, column = torch.cat(blocks).unbind(1)
        return row, column

    def real_forms(self) -> list[Form]:
        return [step.real for step in self.steps if step.real]

    def reference_forms(self) -> list[Form]:
        return [step.reference for step in self.steps if step.reference]

    def numeric_forms(self, step: float) -> list[Form]:
        """The reference, with finite differences of this step for its derivatives."""
        numeric = [i for i, layer in enumerate(self.steps) if layer.numeric][: self.numeric_order]
        forms = (
            partial(layer.numeric, step=step) if layer.numeric and i in numeric else layer.reference
            for i, layer in enumerate(self.steps)
        )
        return [form for form in forms if form]

    def run(self, forms: Sequence[Form], inputs: Sequence[Tensor] | None = None) -> object:
        fn: Fn = self.case.sample
        for form in reversed(forms):
            fn = form(fn)
        return fn(*(self.inputs if inputs is None else inputs))


class Setting(NamedTuple):
    api: Any  # torch.func, or a module that stands in for it
    seed: int
    compile_backend: str = DEFAULT_BACKEND


@dataclass(frozen=True)
class Check:
    cases: Callable[[Pool], Iterable[Case]]
    build: Callable[[Case, Setting], Trial]
    if_no_cases: str = "nothing-comparable"  # the reason for `untested`

    def trial(self, case: Case, setting: Setting) -> Trial:
        trial = self.build(case, setting)
        if case.sample.as_written:
            return replace(trial, promise=Promise.RUNS, shared_as=None, loop_key=None)
        if trial.order and trial.promise is Promise.EQUALS:
            trial = replace(trial, projection=partial(self._projection, case, setting))
        if Trait.READS_PAST_ITS_INPUT in case.sample.op.traits:
            return replace(trial, steps=[Step.shared(padded), *trial.steps])
        return trial

    def _projection(self, case: Case, setting: Setting) -> Trial:
        return self.trial(replace(case, projected=True), setting)
