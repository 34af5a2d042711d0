"""Mutations of the values in tensors."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from vmap_conformance.samples.mutations.operands import inexact_of, is_definite, real_of
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.template import Tensors, replaced

_MAX_BINS = 200


def exact_zeros(sample: Sample) -> Iterator[Sample]:
    """Zeroes every third entry, and then a single one: `prod` has a formula for each."""
    for position in inexact_of(sample)[:2]:
        is_spd = is_definite(sample.tensors[position])
        change = _block_diagonal if is_spd else partial(_zero_every, 3)
        yield sample.map_tensors(Change.VALUES, f"zeros in tensor {position}", change, [position])
    for position in inexact_of(sample)[:1]:
        if sample.tensors[position].numel() > 4 and not is_definite(sample.tensors[position]):
            change = partial(_zero_every, 2**40)
            yield sample.map_tensors(Change.VALUES, "a single zero", change, [position])


def _zero_every(period: int, tensor: Tensor) -> Tensor:
    return tensor.masked_fill(_entry_indices(tensor) % period == min(1, tensor.numel() - 1), 0)


def _block_diagonal(matrices: Tensor) -> Tensor:
    """Zeroes the first row and column off the diagonal, which keeps a matrix definite."""
    is_first = torch.arange(matrices.shape[-1], device=matrices.device) == 0
    return matrices.masked_fill(is_first ^ is_first[:, None], 0)


def zero_for_an_operand(sample: Sample) -> Iterator[Sample]:
    """Derivative formulas special-case an exponent or factor of zero, often wrongly."""
    if inexact_of(sample) == [0, 1]:
        yield sample.map_tensors(
            Change.VALUES, "tensor 1 a 0-d zero", lambda t: t.new_zeros(()), [1]
        )


def identity_matrices(sample: Sample) -> Iterator[Sample]:
    """Makes the first lane the identity matrix, whose eigenvalues all repeat."""
    for position in inexact_of(sample)[:2]:
        tensor = sample.tensors[position]
        if tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1:
            identity = torch.eye(tensor.shape[-1]).to(tensor).expand_as(tensor).contiguous()
            lanes = _with_first_lane(sample, position, identity)
            yield sample.derive(Change.VALUES, f"tensor {position} the identity", lanes=lanes)


def spread_values(sample: Sample) -> Iterator[Sample]:
    for position in inexact_of(sample)[:1]:
        yield sample.map_tensors(
            Change.VALUES, "values spread 8 times", lambda t: t * 8, [position]
        )


def on_edges(sample: Sample) -> Iterator[Sample]:
    """Puts values on the call's bounds, on the bin edges between them, and on -1 and 1."""
    bounds = _bounds_of(sample)
    edges = [*bounds, -1.0, 1.0]
    counts = [n for _, n in sample.template.constants() if type(n) is int and 1 < n <= _MAX_BINS]
    if counts and len(set(bounds)) > 1:
        low, high = min(bounds), max(bounds)
        edges += [low + (high - low) * i / counts[0] for i in range(1, counts[0])]
    for position in real_of(sample)[:2]:
        change = partial(_with_edges, edges=edges)
        yield sample.map_tensors(Change.EDGES, f"tensor {position} on edges", change, [position])


def on_mirrored_edges(sample: Sample) -> Iterator[Sample]:
    """Puts values on the negative of each bound, and halfway between integers."""
    edges = [*(-bound for bound in _bounds_of(sample)), 0.5, -0.5, 2.5]
    for position in real_of(sample)[:1]:
        change = partial(_with_edges, edges=edges)
        yield sample.map_tensors(Change.EDGES, "on mirrored edges", change, [position])


def _bounds_of(sample: Sample) -> list[float]:
    """The Python numbers in the call that may be bounds, such as those of `clamp`."""
    numbers = [v for _, v in sample.template.constants() if type(v) in (int, float)]
    return [n for n in numbers if isinstance(n, float)] or numbers[1:]


def _with_edges(tensor: Tensor, edges: Sequence[float]) -> Tensor:
    """Fills the tensor with `edges`, but keeps every fourth entry so that lanes differ."""
    index = _entry_indices(tensor)
    values = torch.tensor(edges, dtype=torch.float64).to(tensor)
    return tensor.where(index % 4 == 3, values[(index - index // 4) % len(edges)])


def ties(sample: Sample) -> Iterator[Sample]:
    """Leaves two distinct values in the first operand; then makes the second equal it."""
    positions = real_of(sample)
    for first in positions[:1]:
        if sample.tensors[first].numel() > 1:
            yield sample.map_tensors(
                Change.TIES, "ties", lambda t: 0.3 + 0.4 * (t > t.mean()).to(t), [first]
            )
    if pair := _first_alike(sample):
        lanes = tuple(replaced(lane, pair[1], lane[pair[0]].clone()) for lane in sample.lanes)
        yield sample.derive(Change.TIES, f"tensors {pair[0]} and {pair[1]} equal", lanes=lanes)


def all_equal(sample: Sample) -> Iterator[Sample]:
    """Makes the first lane constant, so it ties along every dim. Sums of 0.5 are exact."""
    for position in (i for i in real_of(sample)[:1] if sample.tensors[i].numel() > 1):
        lanes = _with_first_lane(sample, position, torch.full_like(sample.tensors[position], 0.5))
        yield sample.derive(Change.EDGES, "all entries equal", lanes=lanes)


def coinciding_operands(sample: Sample) -> Iterator[Sample]:
    """Makes the first operand twice the second, or a later pair of operands equal."""
    for a, b in combinations(real_of(sample)[:3], 2):
        if sample.tensors[a].shape == sample.tensors[b].shape:
            factor = 2 if (a, b) == (0, 1) else 1
            lanes = tuple(replaced(lane, a, factor * lane[b].to(lane[a])) for lane in sample.lanes)
            yield sample.derive(Change.TIES, f"tensor {a} {factor} times tensor {b}", lanes=lanes)


def far_apart(sample: Sample) -> Iterator[Sample]:
    """Moves two operands so far apart that even `2 ** (b - a)` overflows."""
    if len(sample.tensors) == 2 and (pair := _first_alike(sample)):
        lanes = tuple((lane[pair[0]] - 500, lane[pair[1]] + 600) for lane in sample.lanes)
        yield sample.derive(Change.FAR, "operands far apart", lanes=lanes)


def _first_alike(sample: Sample) -> list[int]:
    """The positions of the first two float tensors, if their shapes and dtypes match."""
    pair = real_of(sample)[:2]
    kinds = {(sample.tensors[i].shape, sample.tensors[i].dtype) for i in pair}
    return pair if len(pair) == 2 and len(kinds) == 1 else []


def _with_first_lane(sample: Sample, position: int, tensor: Tensor) -> tuple[Tensors, ...]:
    return (replaced(sample.tensors, position, tensor), *sample.lanes[1:])


def _entry_indices(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
