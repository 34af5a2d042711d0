"""Gives each lane its own data where an OpInfo draws the same tensor every time.

With equal lanes, a rule that mixes them up would pass. The new data must stay valid for the op, so
indices stay in range, distributions sum to 1, and definite matrices stay definite.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Generator, Tensor

from vmap_conformance.ops.tensors import has_arithmetic, is_hermitian, is_inexact
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.template import replaced

Variation = Callable[[Tensor, Generator], Tensor]


def with_distinct_lanes(sample: Sample, generator: Generator) -> Sample:
    """Varies each tensor that is equal in all lanes, in the first way that the op accepts."""
    constant = [i for i, t in enumerate(sample.tensors) if t.numel() and not sample.varies[i]]
    if not constant or sample.eager.fails:
        return sample
    lanes = sample.lanes
    for position in constant:
        tensor = sample.tensors[position].cpu()
        for variation in _variations(tensor):
            varied = [
                replaced(lane, position, variation(tensor, generator).to(lane[position]))
                for lane in lanes[1:]
            ]
            label = f"{sample.label}, other values in tensor {position}"
            if sample.reporter.announce_probe(label) and sample.runs_alike_on(varied):
                lanes = (lanes[0], *varied)
                break
    return replace(sample, lanes=lanes)


def _variations(tensor: Tensor) -> Iterator[Variation]:
    """The ways to vary this tensor, the largest change first."""
    if tensor.dtype is torch.bool:
        yield from (_random_mask, _shuffled)
    elif not has_arithmetic(tensor.dtype):
        yield _shuffled
    elif not is_inexact(tensor):
        if tensor.min() == tensor.max():
            yield _smaller_integers
        else:
            yield _other_offsets if _may_be_offsets(tensor) else _shuffled
    elif not tensor.any():
        yield _small_positives
    elif _is_distribution(tensor):
        yield from (_other_distribution, _shuffled)
    elif is_hermitian(tensor):
        yield from (_congruent, _scaled)
    elif _holds_labels(tensor):
        yield from (_shuffled, _jittered)
    else:
        yield from (_jittered, _scaled, _shuffled)


def _may_be_offsets(tensor: Tensor) -> bool:
    return (
        tensor.dim() == 1
        and len(tensor) > 1
        and bool(tensor[0] == 0)
        and bool((tensor.diff() >= 0).all())
    )


def _is_distribution(tensor: Tensor) -> bool:
    if tensor.is_complex() or tensor.dim() == 0 or tensor.shape[-1] < 2:
        return False
    return bool((tensor >= 0).all() and ((tensor.sum(-1) - 1).abs() < 1e-5).all())


def _holds_labels(tensor: Tensor) -> bool:
    if tensor.is_complex():
        return False
    return bool(((tensor == 0) | (tensor.abs() == 1)).all() and tensor.min() < tensor.max())


def _factors(shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Random factors in (0.5, 1), which preserve signs, zeros and the range of probabilities."""
    return 0.5 + 0.5 * torch.rand(shape, generator=generator, dtype=torch.float64)


def _jittered(tensor: Tensor, generator: Generator) -> Tensor:
    return tensor * _factors(tensor.shape, generator)


def _scaled(tensor: Tensor, generator: Generator) -> Tensor:
    return tensor * _factors((), generator)


def _small_positives(tensor: Tensor, generator: Generator) -> Tensor:
    return _factors(tensor.shape, generator) - 0.5


def _congruent(tensor: Tensor, generator: Generator) -> Tensor:
    """D A D for a positive diagonal D, which keeps symmetry and definiteness."""
    diagonal = _factors(tensor.shape[:-1], generator)
    return tensor * (diagonal[..., None] * diagonal[..., None, :])


def _other_distribution(tensor: Tensor, generator: Generator) -> Tensor:
    weights = _jittered(tensor, generator).roll(_below(tensor.shape[-1], generator), -1)
    return weights / weights.sum(-1, keepdim=True)


def _shuffled(tensor: Tensor, generator: Generator) -> Tensor:
    order = torch.randperm(tensor.numel(), generator=generator)
    # Through bytes, since not every dtype can be indexed.
    entries = tensor.resolve_conj().reshape(-1, 1).contiguous().view(torch.uint8)
    return entries[order].view(tensor.dtype).reshape(tensor.shape)


def _random_mask(tensor: Tensor, generator: Generator) -> Tensor:
    return torch.rand(tensor.shape, generator=generator) < 0.5


def _smaller_integers(tensor: Tensor, generator: Generator) -> Tensor:
    """Any integer between 0 and a valid index or length is valid too."""
    value = int(tensor.max())
    low, high = min(value, 0), min(max(value, 1), 2**62)
    return torch.randint(low, high + 1, tensor.shape, generator=generator)


def _other_offsets(tensor: Tensor, generator: Generator) -> Tensor:
    """Offsets that are still sorted, with the same ends. Kernels do not check them."""
    values, places = tensor.unique(return_inverse=True)
    room = min(int(values[-1]), 100 * len(values)) - 1
    inner = torch.randperm(room, generator=generator)[: len(values) - 2].sort().values + 1
    return torch.cat([values[:1], inner.to(values), values[-1:]])[places]


def _below(limit: int, generator: Generator) -> int:
    return int(torch.randint(limit, (), generator=generator))
