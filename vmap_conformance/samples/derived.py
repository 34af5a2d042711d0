"""Edge-case samples derived from an op's ordinary ones.

Each function here proposes samples. The pool keeps those that the eager op accepts or, for
invalid calls, those that it rejects.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.ops.device import has_dtype
from vmap_conformance.ops.op import dtype_name
from vmap_conformance.ops.parameters import DIM_NAME
from vmap_conformance.ops.tensors import is_hermitian, is_inexact
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.template import ArgumentKey
from vmap_conformance.samples.variety import has_a_float

Derivation = Callable[[Sample], Iterator[Sample]]

_MAX_OPERANDS = 4


def keyed(derivation: Derivation, source: Sample) -> Iterator[Sample]:
    """What the generator makes of the source, each under its own key."""
    for index, sample in enumerate(derivation(source)):
        yield replace(sample, key=f"{source.key}/{derivation.__name__}/{index}")


def is_made_by(sample: Sample, derivations: Iterable[Derivation]) -> bool:
    return any(f"/{derivation.__name__}/" in sample.key for derivation in derivations)


def arguments_of(sample: Sample) -> list[int]:
    """The positions of all tensors but a module's state, whose shapes belong to the module."""
    return [i for i in range(len(sample.tensors)) if i not in sample.state]


def _operands(sample: Sample) -> list[int]:
    return arguments_of(sample)[:_MAX_OPERANDS]


def inexact_of(sample: Sample) -> list[int]:
    """A module's inputs come before its state, since most generators take only the first few."""
    positions = [*arguments_of(sample), *sample.state]
    return [i for i in positions if is_inexact(sample.tensors[i]) and sample.tensors[i].numel()]


def _each_and_all(sample: Sample) -> Iterator[tuple[str, list[int]]]:
    yield "all tensors", arguments_of(sample)
    if len(arguments_of(sample)) > 1:
        yield from ((f"tensor {i}", [i]) for i in _operands(sample))


def _reshaped(
    sample: Sample, kind: str, how: str, change: Callable[[Tensor], Tensor]
) -> Iterator[Sample]:
    for which, at in _each_and_all(sample):
        chosen = [sample.tensors[i] for i in at]
        if all(t.numel() for t in chosen) and any(change(t).shape != t.shape for t in chosen):
            yield sample.map_tensors(kind, f"{which} {how}", lambda t: change(t).clone(), at)


def _dim_arguments(sample: Sample) -> Iterator[tuple[ArgumentKey, Any]]:
    positions = sample.op.dim_arguments
    for key, value in sample.template.constants():
        dims = value if isinstance(value, list | tuple) else [value]
        is_dim = DIM_NAME.fullmatch(key) if isinstance(key, str) else key in (positions or ())
        if (is_dim or positions is None) and dims and all(type(dim) is int for dim in dims):
            yield key, value


def _map_dims(value: Any, change: Callable[[int], int]) -> Any:
    return change(value) if isinstance(value, int) else type(value)(map(change, value))


def _rank(sample: Sample) -> int:
    return max(1, sample.tensors[0].dim())


def other_dims(sample: Sample) -> Iterator[Sample]:
    """Each dim under its other sign, and the first and last dims in its place."""
    rank = _rank(sample)
    for key, value in _dim_arguments(sample):
        mirrored = _map_dims(value, lambda dim: dim - rank if dim >= 0 else dim + rank)
        ends = (0, -1, -rank) if isinstance(value, int) else ()
        for dims in [mirrored, *sorted(set(ends) - {value, mirrored} if ends else ())]:
            yield sample.with_argument("dim", key, dims)


def no_dims(sample: Sample) -> Iterator[Sample]:
    """An empty list means every dim to some ops and none to others, and a rule must agree."""
    for key, value in _dim_arguments(sample):
        if not isinstance(value, int):
            yield sample.with_argument("dim", key, type(value)())


def zero_dim_operands(sample: Sample) -> Iterator[Sample]:
    return _reshaped(sample, "rank", "0-d", lambda t: t.flatten()[0])


def zero_dim_call(sample: Sample) -> Iterator[Sample]:
    """Every tensor 0-d, so that a lane has no dim of its own to tell from the batch dim."""
    yield sample.map_tensors(
        "rank", "all 0-d", lambda t: t.flatten()[0].clone(), arguments_of(sample)
    )


def zero_dim_call_along_a_dim(sample: Sample) -> Iterator[Sample]:
    """The same along dim -1, which a 0-d tensor admits although it has no dims."""
    dims = list(_dim_arguments(sample))
    for made in zero_dim_call(sample) if dims else ():
        for key, value in dims:
            made = made.with_argument(
                "rank", key, -1 if isinstance(value, int) else type(value)([-1])
            )
        yield made


def zero_dim_masks(sample: Sample) -> Iterator[Sample]:
    """As an index, a 0-d mask adds a dim where every other takes one away."""
    if masks := [i for i in arguments_of(sample)[1:] if sample.tensors[i].dtype is torch.bool]:
        rest = arguments_of(sample)[masks[0] :]
        how = f"0-d from tensor {masks[0]} on"
        yield sample.map_tensors("rank", how, lambda t: t.flatten()[0].clone(), rest)


def zero_for_an_operand(sample: Sample) -> Iterator[Sample]:
    """Formulas treat an exponent or a factor of zero apart, and then miss its derivative."""
    if inexact_of(sample) == [0, 1]:
        yield sample.map_tensors("values", "tensor 1 a 0-d zero", lambda t: t.new_zeros(()), [1])


def size_one_operands(sample: Sample) -> Iterator[Sample]:
    yield from _reshaped(sample, "size", "of sizes 1", lambda t: t[(slice(1),) * t.dim()])
    yield from _reshaped(sample, "size", "of first size 1", lambda t: t[:1] if t.dim() else t)


def other_ranks(sample: Sample) -> Iterator[Sample]:
    yield from _reshaped(sample, "rank", "a rank lower", lambda t: t[0] if t.dim() else t)
    yield from _reshaped(sample, "rank", "a rank higher", lambda t: torch.stack([t, t]))


def equal_sizes(sample: Sample) -> Iterator[Sample]:
    """With all sizes alike, a rule that takes one dim for another still runs."""
    sizes = {size for tensor in sample.tensors for size in tensor.shape if size > 1}
    if len(sizes) > 1 and not sample.state:
        cut = slice(min(sizes))
        yield sample.map_tensors(
            "size", "all sizes equal", lambda t: t[(cut,) * t.dim()].clone(), arguments_of(sample)
        )


def ambiguous_ranks(sample: Sample) -> Iterator[Sample]:
    """All sizes alike and the last operand a rank lower: a batch of vectors, or one matrix?"""
    last = arguments_of(sample)[1:][-1:]
    if last and sample.tensors[0].dim() > 2 and sample.tensors[last[0]].dim() > 1:
        square = next(equal_sizes(sample), sample)
        yield square.map_tensors(
            "rank", f"tensor {last[0]} a rank lower", lambda t: t[0].clone(), last
        )


def exact_zeros(sample: Sample) -> Iterator[Sample]:
    def zero_every(period: int) -> Callable[[Tensor], Tensor]:
        def change(tensor: Tensor) -> Tensor:
            index = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
            return tensor.masked_fill(index % period == min(1, tensor.numel() - 1), 0)

        return change

    for position in inexact_of(sample)[:2]:
        change = _decoupled if is_definite(sample.tensors[position]) else zero_every(3)
        yield sample.map_tensors("values", f"zeros in tensor {position}", change, [position])
    for position in inexact_of(sample)[:1]:
        if sample.tensors[position].numel() > 4 and not is_definite(sample.tensors[position]):
            yield sample.map_tensors("values", "a single zero", zero_every(2**40), [position])


def is_definite(tensor: Tensor) -> bool:
    """An op may need its matrices positive-definite, and not check that they are."""
    if not is_hermitian(tensor) or tensor.shape[-1] < 2:
        return False
    return not torch.linalg.cholesky_ex(tensor.cpu().to(torch.complex128)).info.any()


def _decoupled(matrices: Tensor) -> Tensor:
    """Zeros beside the first diagonal entry, which keep a matrix definite."""
    is_first = torch.arange(matrices.shape[-1], device=matrices.device) == 0
    return matrices.masked_fill(is_first ^ is_first[:, None], 0)


def identity_matrices(sample: Sample) -> Iterator[Sample]:
    """The first lane is the identity; the others stay as they are."""
    for position in inexact_of(sample)[:2]:
        tensor = sample.tensors[position]
        if tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] > 1:
            identity = torch.eye(tensor.shape[-1]).to(tensor).expand_as(tensor).contiguous()
            first = tuple(identity if i == position else t for i, t in enumerate(sample.tensors))
            lanes = (first, *sample.lanes[1:])
            yield sample.derive("values", f"tensor {position} the identity", lanes=lanes)


def spread_values(sample: Sample) -> Iterator[Sample]:
    for position in inexact_of(sample)[:1]:
        yield sample.map_tensors("values", "values spread 8 times", lambda t: t * 8, [position])


def python_scalars(sample: Sample) -> Iterator[Sample]:
    """float32 tensors beside a Python float, which must not widen them."""
    if not inexact_of(sample):
        return
    single = _cast(sample, torch.float32, inexact_of(sample))
    beside = [single] if has_a_float(sample) else []
    if len(sample.tensors) > 1 and not sample.state:
        beside += [
            single.with_constant("dtype", f"tensor {position} a Python float", position, 1.5)
            for position in inexact_of(sample)[:3]
        ]
    for narrow in beside:
        yield narrow
        if any(t.dim() for t in narrow.tensors) and all(t.numel() for t in narrow.tensors):
            yield from islice(zero_dim_operands(narrow), 1)


def python_integers(sample: Sample) -> Iterator[Sample]:
    """A Python int for an operand of a bitwise op, which then takes another overload."""
    if len(sample.tensors) == 2 and all(t.dtype is torch.int64 for t in sample.tensors):
        for position in (0, 1):
            yield sample.with_constant("dtype", f"tensor {position} a Python int", position, 3)


def _cast(sample: Sample, dtype: torch.dtype, at: list[int]) -> Sample:
    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_complex():
            return tensor.to(dtype)
        return tensor.to(dtype.to_complex()) if dtype.is_floating_point else tensor.real.to(dtype)

    which = f"tensor {at[0]}" if len(at) < len(inexact_of(sample)) else "all"
    return sample.map_tensors("dtype", f"{which} in {dtype_name(dtype)}", change, at)


def single_precision(sample: Sample) -> Iterator[Sample]:
    if inexact_of(sample):
        yield _cast(sample, torch.float32, inexact_of(sample))


def mixed_dtypes(sample: Sample) -> Iterator[Sample]:
    """float32 but for one operand, whole or 0-d: promotion treats the two differently."""
    positions = inexact_of(sample)
    if not positions:
        numbers = [i for i in _operands(sample) if sample.tensors[i].dtype is torch.int64]
        for position in numbers:
            yield from _whole_and_zero_dim(_cast(sample, torch.int32, [position]), position)
        return
    single = _cast(sample, torch.float32, positions)
    yield single
    other = torch.float64 if has_dtype(sample.op.device, torch.float64) else torch.float16
    for position in positions[:_MAX_OPERANDS]:
        for dtype in (other, torch.int64) if len(positions) > 1 else (torch.int64,):
            yield from _whole_and_zero_dim(_cast(single, dtype, [position]), position)


def _whole_and_zero_dim(sample: Sample, position: int) -> Iterator[Sample]:
    yield sample
    if sample.tensors[position].dim() and sample.tensors[position].numel():
        yield sample.map_tensors("dtype", "0-d", lambda t: t.flatten()[0].clone(), [position])


def numbers_beyond_the_dtype(sample: Sample) -> Iterator[Sample]:
    """int32 tensors beside a Python int that they cannot hold."""
    if len(inexact_of(sample)) == len(sample.tensors) == 2:
        narrow = _cast(sample, torch.int32, [0, 1])
        yield narrow.with_constant("dtype", "tensor 1 a large Python int", 1, 2**40)


def dims_out_of_range(sample: Sample) -> Iterator[Sample]:
    """Just outside, where the batch dim would make room for them."""
    rank = _rank(sample)
    for key, value in _dim_arguments(sample):
        for dim in (rank, rank + 1, -rank - 1, -rank - 2):
            dims = dim if isinstance(value, int) else type(value)([*value[:-1], dim])
            yield sample.with_argument("dim", key, dims)


def lowest_ranks(sample: Sample) -> Iterator[Sample]:
    return _reshaped(sample, "rank", "1-d", lambda t: t[(0,) * max(0, t.dim() - 1)])


def mismatched_sizes(sample: Sample) -> Iterator[Sample]:
    for position in _operands(sample):
        shape = sample.tensors[position].shape
        for dim in sorted({0, len(shape) - 1}) if shape and 0 not in shape else ():

            def longer(tensor: Tensor, dim: int = dim) -> Tensor:
                return torch.cat([tensor, tensor.narrow(dim, 0, 1)], dim)

            how = f"tensor {position} longer in dim {dim}"
            yield sample.map_tensors("size", how, longer, [position])


OF_VALUES: tuple[Derivation, ...] = (exact_zeros, identity_matrices, spread_values)
# Calls without a dim to work along. Formulas that count dims or entries go wrong on these.
DEGENERATE: tuple[Derivation, ...] = (
    zero_dim_call_along_a_dim,
    zero_dim_call,
    zero_dim_masks,
    zero_for_an_operand,
    no_dims,
)
OF_FORM: tuple[Derivation, ...] = (
    other_dims,
    zero_dim_operands,
    size_one_operands,
    other_ranks,
    equal_sizes,
    ambiguous_ranks,
    python_scalars,
    python_integers,
)
INVALID: tuple[Derivation, ...] = (
    dims_out_of_range,
    zero_dim_operands,
    lowest_ranks,
    other_ranks,
    size_one_operands,
    mismatched_sizes,
)
