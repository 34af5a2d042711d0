"""Saves calls and memory in making the samples of a large function or module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.mutations.operands import arguments_of
from vmap_conformance.samples.sample import Change, Sample

# Sizes are in elements.
_MAX_SIZE_FOR_ALL_LANES = 100_000
_FEW_LANES = 3
_MAX_KEPT = 8_000_000  # in one lane of all mutants together
_MAX_TRIED = 60_000_000  # in all the mutants that the op is called on
_MAX_UNCUT_SIZE = 10_000
_CUT_SIZES = (4, 16)
_DIMS_TO_CUT = (slice(None), slice(-1), slice(2, None), slice(1))

Keep = Callable[[Sample], bool]


@dataclass
class Quota:
    """Limits the total size of the mutants that are tried, and of those that are kept."""

    left_out: int = 0  # mutants, or whole mutations once nothing more can be tried
    _kept: int = 0
    _tried: int = 0

    def restrict(
        self, sources: Sequence[Sample], keep: Keep, mutations: int
    ) -> tuple[list[Sample], Keep]:
        """The smallest source, if there is room to mutate it, and `keep` within the quota."""
        source = min(sources, key=lambda sample: sample.size, default=None)
        if source and self._tried + source.size <= _MAX_TRIED:
            return [source], partial(self._admits, source, keep)
        self.left_out += mutations if source else 0
        return [], keep

    def _admits(self, source: Sample, keep: Keep, mutant: Sample) -> bool:
        shared = set(map(id, source.tensors))
        added = sum(tensor.numel() for tensor in mutant.tensors if id(tensor) not in shared)
        if self._kept + added > _MAX_KEPT or self._tried + mutant.size > _MAX_TRIED:
            self.left_out += 1
            return False
        self._tried += mutant.size
        if not keep(mutant):
            return False
        self._kept += added + sum(map(torch.numel, mutant.eager.outputs))
        return True


def with_few_lanes(sample: Sample) -> Sample:
    is_small = sample.size <= _MAX_SIZE_FOR_ALL_LANES
    return sample if is_small else replace(sample, lanes=sample.lanes[:_FEW_LANES])


def with_distinct_state(sample: Sample, generator: torch.Generator) -> Sample:
    """Varies all of a module's state at once. Tensor by tensor, each would cost a call per lane."""
    state = {i for i in sample.state if is_inexact(sample.tensors[i])}

    def varied(tensor: Tensor) -> Tensor:
        factors = torch.rand(tensor.shape, generator=generator).mul_(0.5).add_(0.5).to(tensor)
        return factors.mul_(tensor) if tensor.any() else factors.sub_(0.5)

    others = [
        tuple(varied(x) if i in state else x for i, x in enumerate(lane))
        for lane in sample.lanes[1:]
    ]
    if state and sample.runs_alike_on(others):
        return replace(sample, lanes=(sample.tensors, *others))
    return sample


def cut_down(sample: Sample) -> Sample | None:
    """A copy with much smaller arguments, on which many more cases are affordable.

    Every dim is cut or, if the function rejects that, only some are.
    """
    arguments = arguments_of(sample)

    def size_of(sample: Sample) -> int:
        return sum(sample.tensors[i].numel() for i in arguments)

    if size_of(sample) <= _MAX_UNCUT_SIZE:
        return None
    for dims, size in product(_DIMS_TO_CUT, _CUT_SIZES):
        cut = sample.map_tensors(Change.SIZE, "cut down", partial(_cut, dims, size), arguments)
        if 2 * size_of(cut) > size_of(sample) or cut.eager.fails:
            continue
        if cut.has_finite_outputs >= sample.has_finite_outputs and cut.runs_alike_on(cut.lanes[1:]):
            return replace(cut, key=f"{sample.key}/cut")
    return None


def _cut(dims: slice, size: int, tensor: Tensor) -> Tensor:
    chosen = range(tensor.dim())[dims]
    return tensor[tuple(slice(size if d in chosen else None) for d in range(tensor.dim()))].clone()
