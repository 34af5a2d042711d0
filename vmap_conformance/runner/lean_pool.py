"""The samples of a large function, made with as few calls and copies as will do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product

import torch
from torch import Tensor

from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.derived import Derivation, arguments_of
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.vary import with_distinct_lanes

_LARGE = 100_000  # elements
_LANES_IF_LARGE = 3
_MAX_DERIVED_ELEMENTS = 8_000_000  # in one lane of all derived samples together
_MAX_PROBED_ELEMENTS = 60_000_000  # in all the derived samples that are tried
_ORDINARY = 10_000  # elements of arguments that need no smaller copy
_SMALLER_SIZES = (4, 16)
_DIMS_TO_CUT = (slice(None), slice(-1), slice(2, None), slice(1))


@dataclass
class LeanPool(Pool):
    samples_left_out: int = 0
    _derived_elements: int = 0
    _probed_elements: int = 0

    def _drawn(self, requires_grad: bool) -> tuple[list[Sample], int]:
        return super()._drawn(False)  # a user's function draws alike for derivatives

    @property
    def as_drawn(self) -> list[Sample]:
        return self._drawn(False)[0]

    @cached_property
    def runnable(self) -> list[Sample]:
        """With a smaller copy of each large example, on which many more cases are affordable."""
        samples = super().runnable
        return [*samples, *chain.from_iterable(map(_smaller, samples))]

    @cached_property
    def _for_derivatives(self) -> list[Sample]:
        return self.own

    def _distinct(self, sample: Sample) -> Sample:
        if sample.size > _LARGE:
            sample = replace(sample, lanes=sample.lanes[:_LANES_IF_LARGE])
        generator = generator_from(self.seed, self.op.name, sample.label)
        return _with_distinct_lanes(sample, generator)

    def derive(
        self,
        sources: Sequence[Sample],
        derivations: Iterable[Derivation],
        wanted: Callable[[Sample], bool],
        per_kind: int = 2,
    ) -> Iterator[Sample]:
        source = min(sources, key=lambda sample: sample.size, default=None)
        shared = {id(tensor) for tensor in source.tensors} if source else set()

        def is_wanted(sample: Sample) -> bool:
            added = sum(tensor.numel() for tensor in sample.tensors if id(tensor) not in shared)
            if (
                self._derived_elements + added > _MAX_DERIVED_ELEMENTS
                or self._probed_elements + sample.size > _MAX_PROBED_ELEMENTS
            ):
                self.samples_left_out += 1
                return False
            self._probed_elements += sample.size
            if not wanted(sample):
                return False
            self._derived_elements += added + sum(map(torch.numel, sample.eager.outputs))
            return True

        if self._probed_elements + (source.size if source else 0) > _MAX_PROBED_ELEMENTS:
            self.samples_left_out += len(list(derivations))
            return iter(())
        return super().derive([source] if source else [], derivations, is_wanted, per_kind)


def _with_distinct_lanes(sample: Sample, generator: torch.Generator) -> Sample:
    """Varies a module's state all at once, to spare five calls for each of its tensors."""
    state = {i for i in sample.state if is_inexact(sample.tensors[i])}

    def varied(tensor: Tensor) -> Tensor:
        factors = torch.rand(tensor.shape, generator=generator).mul_(0.5).add_(0.5).to(tensor)
        return factors.mul_(tensor) if tensor.any() else factors.sub_(0.5)

    others = [
        tuple(varied(x) if i in state else x for i, x in enumerate(lane))
        for lane in sample.lanes[1:]
    ]
    if state and sample.runs_alike_on(others):
        sample = replace(sample, lanes=(sample.tensors, *others))
    return with_distinct_lanes(sample, generator)


def _smaller(sample: Sample) -> list[Sample]:
    """Cuts the arguments short in every dim or, if the function rejects that, in some."""
    arguments = arguments_of(sample)

    def size_of(sample: Sample) -> int:
        return sum(sample.tensors[i].numel() for i in arguments)

    for dims, size in product(_DIMS_TO_CUT, _SMALLER_SIZES) if size_of(sample) > _ORDINARY else ():
        cut = sample.map_tensors("size", "cut down", _cutting(dims, size), arguments)
        if 2 * size_of(cut) > size_of(sample) or cut.eager.fails:
            continue
        if cut.has_finite_outputs >= sample.has_finite_outputs and cut.runs_alike_on(cut.lanes[1:]):
            return [replace(cut, key=f"{sample.key}/cut")]
    return []


def _cutting(dims: slice, size: int) -> Callable[[Tensor], Tensor]:
    def cut(tensor: Tensor) -> Tensor:
        chosen = range(tensor.dim())[dims]
        return tensor[
            tuple(slice(size if d in chosen else None) for d in range(tensor.dim()))
        ].clone()

    return cut
