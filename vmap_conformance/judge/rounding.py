"""How much of a difference rounding explains, entry by entry.

That is the smaller of two measures. The *observed* error is how far each side is from its float64
twin, and how far that moves when its kernels round otherwise. The *bound* is how far the reference
moves when its inputs, too, are an ulp off. So a transform may round in its own way, but may not be
much less accurate than the loop.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.kernel_results import KernelResults
from vmap_conformance._torch.pytree import tree_leaves
from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.judge.answer import Answer, ask_reference, ask_transform
from vmap_conformance.judge.compare import entries, is_exact, largest_by_leaf, sizes
from vmap_conformance.judge.estimate import MARGIN, MeasuredError, gap, least_error
from vmap_conformance.judge.float64 import float64_twin, widened_inputs
from vmap_conformance.judge.noise import Noise
from vmap_conformance.ops.tensors import is_finite
from vmap_conformance.samples.precision import coarsest
from vmap_conformance.samples.sample import Change

_EPS = torch.finfo(torch.float64).eps
_RERUNS = 24
_LARGE = 100_000  # elements of a sample that gets fewer, since each takes seconds
# A distance from float64 is exact, and noise is larger than real rounding. So half of each will do.
_SHARE = 0.5
_LARGEST_UNMASKED = 1e3  # a larger output may be a mask, which must loosen nothing
_JUMP = 0.05  # of an entry


class _Run(NamedTuple):
    """The transform or the reference, with the values that it gave for these inputs."""

    trial: Trial
    ask: Callable[[Sequence[Tensor]], Answer]
    inputs: Sequence[Tensor]
    values: Tensor
    precision: torch.dtype


class Rounding:
    """Of one trial, given the transform's value and the reference's answer."""

    def __init__(self, trial: Trial, got: Any, reference: Answer) -> None:
        self._trial, self._got = trial, got
        self._sides = [_Side(trial, partial(ask_transform, trial), got)]
        if not reference.error:
            self._sides.append(_Side(trial, partial(ask_reference, trial, None), reference.value))
        # Forward mode has its own formulas, and so loses its own digits.
        is_other_mode = trial.uses_forward_mode and trial.promise is Promise.DERIVATIVE
        self._eager = self._sides if is_other_mode else self._sides[-1:]

    @cached_property
    def _observed(self) -> MeasuredError:
        return MeasuredError(map(self.pooled, self._observations()))

    @cached_property
    def _worst_case(self) -> MeasuredError:
        # Where plain autograd is NaN, it cannot show how much the true derivative must lose.
        is_lost = self._trial.promise is Promise.DERIVATIVE and not is_finite(
            self._eager[-1].run.values
        )
        return self._worst_case_of(self._sides if is_lost else self._eager)

    @cached_property
    def _at_kinks(self) -> MeasuredError:
        return self._worst_case if self._eager is self._sides else self._worst_case_of(self._sides)

    def least(self, want: Any) -> Tensor:
        """The few ulps that every entry may be off, or the user's own tolerance."""
        op, precision = self._trial.case.sample.op, self._trial.precision
        rtol = self._least_relative_errors() if op.rtol is None else op.rtol / MARGIN
        underflow = rtol * torch.finfo(precision).smallest_normal
        atol = underflow if op.atol is None else op.atol / MARGIN
        noise = op.backward_noise / MARGIN if self._trial.order else 0
        return rtol * self.pooled(sizes(want)) + atol + noise

    def _least_relative_errors(self) -> Tensor | float:
        """A coarser step inside the function loosens nothing, if what it loses can be measured."""
        precision, given = self._trial.precision, self._trial.case.sample.tensors
        outside = coarsest(x.dtype for x in given)
        if outside is precision or not all(side.is_twin_exact for side in self._sides):
            return least_error(precision)
        leaves = tree_leaves(self._got)
        errors = (least_error(coarsest([outside, y.dtype])) for y in leaves)
        return torch.cat([torch.full_like(entries(y), e) for y, e in zip(leaves, errors)])

    def measured(self, needed: Tensor) -> Tensor:
        """The error beyond `least`. It is measured only until it reaches what is `needed`."""
        # Entries are often sums of the same terms, so even a zero has the last bits of the others.
        if self._trial.order:
            last_bits = _EPS * self._largest.clamp(min=min(1.0, self._trial.case.output_scale))
        else:
            last_bits = _EPS * self._largest.clamp(max=_LARGEST_UNMASKED)
        needed = needed.where(needed > last_bits, 0)
        # A kernel may leave this much of its largest numbers where the reference has a zero.
        residue = least_error(self._trial.precision) * self._largest_with_outputs
        bound = residue + self._worst_case.up_to(needed - residue)
        if self._trial.precision is torch.float16 and (needed > bound).any():
            # Its range is so short that ordinary functions overflow, and then go on with a 0.
            bound = bound + (torch.inf if self._eager[-1].overflows_inside else 0)
        if self._trial.case.autocast and not self._trial.order:
            # A fused kernel may compute in bfloat16 inside, where no noise reaches.
            bound = bound + self._sides[-1].distance_from_twin
        observed = self._observed.up_to(needed.where(needed <= bound, 0))
        error = torch.minimum(observed, bound).maximum(last_bits)
        if self._trial.case.sample.derivation == Change.TIES:  # the question is which index wins
            error = error.masked_fill(is_exact(self._got), 0)
        return error.masked_fill(self._has_overflowed, torch.inf)

    def loses_half_the_digits(self, needed: Tensor) -> Tensor:
        """Even in float64. Where the function is smooth, only an unstable formula does that."""
        size = self._largest_with_outputs.clamp(min=1)
        is_gross = needed - self.distance_from_float64 > _EPS**0.5 * size
        return is_gross & all(side.is_twin_exact for side in self._sides) & ~self._has_overflowed

    def across_kinks(self, needed: Tensor, reruns: float = torch.inf) -> Tensor:
        """How far the result moves when the inputs may fall on either side of a kink.

        Where it jumps, a few reruns cannot show every value that it may take. Nor does a rerun
        that stays on one side say how far it is to the other, so this does not give up early.
        """
        values = torch.stack([self.pooled(side.run.values.abs()) for side in self._sides])
        jump = _JUMP * values.where(values > 0, torch.inf).amin(0)
        moved = self._at_kinks.up_to(needed.minimum(jump), reruns, may_give_up=False)
        return moved.where(moved < jump, torch.inf)

    @cached_property
    def distance_from_float64(self) -> Tensor:
        return _SHARE * sum((side.distance_from_twin for side in self._sides), torch.zeros(()))

    @property
    def reference_in_float64(self) -> Tensor | None:
        twin = self._sides[-1].twin
        return twin.values if twin else None

    def _observations(self) -> Iterator[Tensor]:
        twins = [side.twin for side in self._sides if side.twin]
        if len(twins) < len(self._sides):
            yield from _moves([side.run for side in self._sides], worst_case=False)
        if twins:
            yield self.distance_from_float64
            yield from _moves(twins, worst_case=False)

    def _worst_case_of(self, sides: Sequence["_Side"]) -> MeasuredError:
        return MeasuredError(map(self.pooled, _moves((s.run for s in sides), worst_case=True)))

    @cached_property
    def _has_overflowed(self) -> Tensor:
        lost = [side.has_overflowed for side in self._eager]
        if len(lost) > 1 and lost[0].any() and self._overflows_without_tangents():
            return lost[1]
        return torch.stack(lost).any(0)

    def _overflows_without_tangents(self) -> bool:
        """Then forward mode's formula is at fault, and not a tangent that is truly too large."""
        trial, count = self._trial, len(self._trial.case.sample.tensors)
        if trial.order > 1 or trial.is_jacobian:
            return False
        inputs = [*trial.inputs[:count], *map(torch.zeros_like, trial.inputs[count:])]
        answer = ask_transform(trial, inputs)
        return not (answer.error or is_finite(entries(answer.value)))

    @cached_property
    def _largest(self) -> Tensor:
        return largest_by_leaf(sizes(self._got), self._got)

    @cached_property
    def _largest_with_outputs(self) -> Tensor:
        return self._largest.clamp(min=self._trial.case.output_scale * (self._trial.order > 0))

    def pooled(self, vector: Tensor) -> Tensor:
        """The entries of a projection are random sums of the same terms, so they share a scale."""
        return largest_by_leaf(vector, self._got) if self._trial.case.projected else vector


class _Side:
    def __init__(self, trial: Trial, ask: Callable[..., Answer], value: Any) -> None:
        self._trial, self._ask, self._value = trial, ask, value

    @cached_property
    def run(self) -> _Run:
        trial = self._trial
        return _Run(trial, self._ask, trial.inputs, entries(self._value), trial.precision)

    @cached_property
    def twin(self) -> _Run | None:
        """The same in float64. None if it is in that already, or cannot be."""
        trial = self._trial
        twin = float64_twin(trial.case.sample, trial.case.lanes_used)
        if twin is None or twin.precision is trial.precision:
            return None
        ask, inputs = partial(self._ask, around_op=twin.around_op), widened_inputs(trial.inputs)
        values = ask(inputs).entries_like(self.run.values)
        return None if values is None else _Run(trial, ask, inputs, values, twin.precision)

    @property
    def distance_from_twin(self) -> Tensor:
        if self.twin is None:
            return torch.zeros(())
        return gap(self.run.values, self.twin.values).nan_to_num(0, 0, 0)

    @property
    def is_twin_exact(self) -> bool:
        return (self.twin or self.run).precision is torch.float64

    @cached_property
    def has_overflowed(self) -> Tensor:
        """Where it is NaN or infinite only because a step left the range of its dtype."""
        lost = ~self.run.values.isfinite()
        if not lost.any() or self.twin is None:
            return torch.zeros_like(lost)
        return lost & self.twin.values.isfinite() & self.overflows_inside

    @cached_property
    def overflows_inside(self) -> bool:
        """Whether some kernel makes a NaN or an infinity of finite numbers."""
        overflows = []

        def note(kernel: str, operands: list[Tensor], result: Tensor) -> None:
            # A Python number is the formula's own, so a NaN or a mask that it brings in is none.
            is_made_here = all(map(is_finite, operands)) and not is_finite(result)
            if is_made_here and "fill" not in kernel:
                overflows.append(len(operands) > 1 or bool(result.isinf().any()))

        with KernelResults(note):
            self._ask()
        return any(overflows)


def _moves(runs: Iterable[_Run], worst_case: bool) -> Iterator[Tensor]:
    """How far each moves under noise, in turn."""
    for moves in zip(*(_noisy_moves(run, worst_case) for run in runs)):
        yield from moves


def _noisy_moves(run: _Run, worst_case: bool) -> Iterator[Tensor]:
    """Every other rerun moves only the inputs: under a dispatch mode, torch takes other paths."""
    # On a sample that lies on the call's bounds, the very question is where each value falls.
    is_on_edges = run.trial.case.sample.derivation == Change.EDGES
    moves_inputs = not is_on_edges or (worst_case and run.trial.order > 0)

    def rerun(seed: int, mode: Callable[[Noise], AbstractContextManager[Any]]) -> Tensor | None:
        noise = Noise(seed, run.precision, worst_case)
        inputs = noise.on_inputs(run.inputs) if moves_inputs else run.inputs
        with mode(noise):
            answer = run.ask(inputs)
        return answer.entries_like(run.values)

    @cache
    def under_an_idle_mode() -> Tensor | None:
        with KernelResults(lambda *_: None):
            answer = run.ask(run.inputs)
        return answer.entries_like(run.values)

    for seed in range(_RERUNS if run.trial.case.sample.size < _LARGE else _RERUNS // 6):
        base = under_an_idle_mode() if seed % 2 and not run.trial.compiles else None
        moved = rerun(seed, nullcontext if base is None else Noise.in_kernels)
        base = run.values if base is None else base
        yield _SHARE * gap(base, base if moved is None else moved).where(base.isfinite(), 0)
