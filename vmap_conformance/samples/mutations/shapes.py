"""Mutations of the ranks and sizes of tensors."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.mutations.operands import MAX_OPERANDS, arguments_of, first_entry
from vmap_conformance.samples.sample import Change, Sample


def zero_dim_operands(sample: Sample) -> Iterator[Sample]:
    return _reshaped(sample, Change.RANK, "0-d", first_entry)


def zero_dim_call(sample: Sample) -> Iterator[Sample]:
    """Makes every tensor 0-d, so that the batch dim is the only dim."""
    yield sample.map_tensors(Change.RANK, "all 0-d", first_entry, arguments_of(sample))


def zero_dim_masks(sample: Sample) -> Iterator[Sample]:
    """Indexing by a 0-d mask adds a dim, whereas any other mask removes some."""
    if masks := [i for i in arguments_of(sample)[1:] if sample.tensors[i].dtype is torch.bool]:
        rest = arguments_of(sample)[masks[0] :]
        how = f"0-d from tensor {masks[0]} on"
        yield sample.map_tensors(Change.RANK, how, first_entry, rest)


def size_one_operands(sample: Sample) -> Iterator[Sample]:
    yield from _reshaped(sample, Change.SIZE, "of sizes 1", lambda t: t[(slice(1),) * t.dim()])
    yield from _reshaped(sample, Change.SIZE, "of first size 1", lambda t: t[:1] if t.dim() else t)


def other_ranks(sample: Sample) -> Iterator[Sample]:
    yield from _reshaped(sample, Change.RANK, "a rank lower", lambda t: t[0] if t.dim() else t)
    yield from _reshaped(sample, Change.RANK, "a rank higher", lambda t: torch.stack([t, t]))


def lowest_ranks(sample: Sample) -> Iterator[Sample]:
    return _reshaped(sample, Change.RANK, "1-d", lambda t: t[(0,) * max(0, t.dim() - 1)])


def equal_sizes(sample: Sample) -> Iterator[Sample]:
    """Gives all dims one size, so that a rule which mixes up two dims does not raise."""
    sizes = {size for tensor in sample.tensors for size in tensor.shape if size > 1}
    if len(sizes) > 1 and not sample.state:
        cut, at = slice(min(sizes)), arguments_of(sample)
        yield sample.map_tensors(
            Change.SIZE, "all sizes equal", lambda t: t[(cut,) * t.dim()].clone(), at
        )


def ambiguous_ranks(sample: Sample) -> Iterator[Sample]:
    """Makes the last operand readable as a batch of vectors or as one matrix."""
    last = arguments_of(sample)[1:][-1:]
    if last and sample.tensors[0].dim() > 2 and sample.tensors[last[0]].dim() > 1:
        square = next(equal_sizes(sample), sample)
        yield square.map_tensors(
            Change.RANK, f"tensor {last[0]} a rank lower", lambda t: t[0].clone(), last
        )


def mismatched_sizes(sample: Sample) -> Iterator[Sample]:
    for position in arguments_of(sample)[:MAX_OPERANDS]:
        shape = sample.tensors[position].shape
        for dim in sorted({0, len(shape) - 1}) if shape and 0 not in shape else ():

            def longer(tensor: Tensor, dim: int = dim) -> Tensor:
                return torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim)

            how = f"tensor {position} longer in dim {dim}"
            yield sample.map_tensors(Change.SIZE, how, longer, [position])


def one_sample(sample: Sample) -> Iterator[Sample]:
    """Drops a dim that all tensors have in some place, as for unbatched `ctc_loss`."""
    shapes = [sample.tensors[i].shape for i in arguments_of(sample)]
    for size in sorted(set.intersection(*map(set, shapes)) if len(shapes) > 1 else ()):
        if any(shape.index(size) for shape in shapes):  # else `other_ranks` has made it

            def change(tensor: Tensor, size: int = size) -> Tensor:
                return tensor.select(tensor.shape.index(size), 0).clone()

            how = f"without dims of {size}"
            made = sample.map_tensors(Change.RANK, how, change, arguments_of(sample))
            yield _at_full_length(made) if made.eager.fails else made


def _at_full_length(sample: Sample) -> Sample:
    """A single sequence has no padding, so set its 0-d lengths to the full length."""
    counts = [i for i, t in enumerate(sample.tensors) if not (t.dim() or is_inexact(t))]
    for position, sequence in zip(counts, (t for t in sample.tensors if t.dim())):
        full = partial(torch.full_like, fill_value=len(sequence))
        sample = sample.map_tensors(Change.RANK, f"tensor {position} the length", full, [position])
    return sample


def _reshaped(
    sample: Sample, kind: Change, how: str, change: Callable[[Tensor], Tensor]
) -> Iterator[Sample]:
    """Applies `change` to all tensors at once and to each alone, where it alters a shape."""
    for which, at in _each_and_all(sample):
        chosen = [sample.tensors[i] for i in at]
        if all(t.numel() for t in chosen) and any(change(t).shape != t.shape for t in chosen):
            yield sample.map_tensors(kind, f"{which} {how}", lambda t: change(t).clone(), at)


def _each_and_all(sample: Sample) -> Iterator[tuple[str, list[int]]]:
    yield "all tensors", arguments_of(sample)
    if len(arguments_of(sample)) > 1:
        yield from ((f"tensor {i}", [i]) for i in arguments_of(sample)[:MAX_OPERANDS])
