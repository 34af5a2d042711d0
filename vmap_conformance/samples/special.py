"""NaN, infinities, extreme numbers and bad indices, to be put into one lane of a batch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import has_arithmetic, is_inexact
from vmap_conformance.samples.sample import Sample


@dataclass(frozen=True)
class Special:
    """One such value, and where it goes."""

    position: int
    lane: int
    entry: int | None  # in the flattened tensor; None for all
    value: float
    also_in: tuple[int, ...] = ()  # the positions of other tensors that get it too

    def __str__(self) -> str:
        entry = "every entry" if self.entry is None else f"entry {self.entry}"
        tensors = " and ".join(map(str, (self.position, *self.also_in)))
        return f"{entry} of tensor {tensors} is {self.value} in lane {self.lane}"

    def put_into(self, tensor: Tensor) -> Tensor:
        """A copy of one lane's tensor, with the value in it."""
        changed = tensor.clone(memory_format=torch.contiguous_format)
        changed.view(-1)[slice(None) if self.entry is None else self.entry] = self.value
        return changed


def special_values(sample: Sample, position: int) -> Iterator[tuple[int | None, float]]:
    """Pairs of an entry and a value for it, those most likely to show a fault first."""
    tensor, traits = sample.tensors[position], sample.op.traits
    if not (tensor.numel() and has_arithmetic(tensor.dtype)) or tensor.dtype is torch.bool:
        return
    if is_inexact(tensor):
        if Trait.LOOPS_BY_VALUE not in traits:
            yield 0, torch.nan
            extremes = torch.finfo(tensor.dtype)
            yield from ((-1, torch.inf), (0, extremes.max), (-1, -torch.inf))
            yield from ((None, -torch.inf), (0, extremes.min), (0, extremes.tiny))
    elif Trait.TRUSTS_ITS_INPUT not in traits and Trait.TRUSTS_ITS_INDICES not in traits:
        limits = torch.iinfo(tensor.dtype)
        values = [*_near_the_range(sample, tensor)]
        if tensor.itemsize < 4:  # a wider integer may be a size, and exhaust the memory
            values += [(0, limits.max), (-1, limits.min)]
        elif _is_elementwise_on_integers(sample):
            values += [(0, limits.max)]
        yield from ((at, n) for at, n in dict.fromkeys(values) if limits.min <= n <= limits.max)


def _is_elementwise_on_integers(sample: Sample) -> bool:
    outputs = sample.eager.outputs
    if len(outputs) != 1 or any(tensor.dtype is not outputs[0].dtype for tensor in sample.tensors):
        return False
    with suppress(RuntimeError):
        return outputs[0].shape == torch.broadcast_shapes(*(t.shape for t in sample.tensors))
    return False


def _near_the_range(sample: Sample, index: Tensor) -> Iterator[tuple[int, int]]:
    """Indices and counts just out of range, which a rule could take for the next lane's."""
    top = int(index.max())
    sizes = {size for tensor in sample.tensors for size in tensor.shape}
    sizes |= {n for _, n in sample.template.constants() if type(n) is int and n < 10_000}
    sizes |= {tensor.numel() for tensor in sample.tensors[:1]}
    beyond = sorted(size for size in sizes if size > top) or [top + 1]
    yield from ((0, -1), (-1, beyond[-1]), (-1, beyond[0]))
    yield 0, int(index.flatten()[0]) + 1  # a first offset must be 0
    yield from ((-1, -beyond[-1] - 1), (-1, int(index.flatten()[-1]) - 1))
