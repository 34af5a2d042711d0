"""Mutations of dtypes, and Python numbers in place of tensors."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from vmap_conformance.ops.device import has_dtype
from vmap_conformance.ops.op import dtype_name
from vmap_conformance.samples.mutations.operands import (
    MAX_OPERANDS,
    arguments_of,
    first_entry,
    inexact_of,
    real_of,
)
from vmap_conformance.samples.mutations.shapes import zero_dim_operands
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.selection import has_a_float


def python_scalars(sample: Sample) -> Iterator[Sample]:
    """Puts a Python float beside float32 tensors, which must not promote them."""
    if not inexact_of(sample):
        return
    single = _cast(sample, torch.float32, inexact_of(sample))
    beside = [single] if has_a_float(sample) else []
    if len(sample.tensors) > 1 and not sample.state:
        beside += [
            single.with_constant(Change.DTYPE, f"tensor {position} a Python float", position, 1.5)
            for position in inexact_of(sample)[:3]
        ]
    for narrow in beside:
        yield narrow
        if any(t.dim() for t in narrow.tensors) and all(t.numel() for t in narrow.tensors):
            yield from islice(zero_dim_operands(narrow), 1)


def python_integers(sample: Sample) -> Iterator[Sample]:
    """Passes a Python int to an integer op, which then takes its Scalar overload."""
    if len(sample.tensors) == 2 and all(t.dtype is torch.int64 for t in sample.tensors):
        for position in (0, 1):
            yield sample.with_constant(Change.DTYPE, f"tensor {position} a Python int", position, 3)


def numbers_beyond_the_dtype(sample: Sample) -> Iterator[Sample]:
    """Puts a Python int beside an int32 tensor that cannot hold it."""
    if len(inexact_of(sample)) == len(sample.tensors) == 2:
        narrow = _cast(sample, torch.int32, [0, 1])
        yield narrow.with_constant(Change.DTYPE, "tensor 1 a large Python int", 1, 2**40)


def real_beside_complex(sample: Sample) -> Iterator[Sample]:
    def change(tensor: Tensor) -> Tensor:
        return torch.complex(tensor, 0.5 - tensor / 4)

    positions = [i for i in real_of(sample) if sample.tensors[i].itemsize >= 4]
    for position in positions[:2] if len(positions) == 2 else ():
        yield sample.map_tensors(Change.DTYPE, f"tensor {position} complex", change, [position])


def complex_among_many(sample: Sample) -> Iterator[Sample]:
    """Makes one of three or more operands complex, or the second of two a Python complex."""
    positions = [i for i in real_of(sample) if sample.tensors[i].itemsize >= 4]
    for position in positions[:3] if len(positions) > 2 else ():
        how = f"tensor {position} complex"
        yield sample.map_tensors(Change.DTYPE, how, lambda t: torch.complex(t, 0.5 - t), [position])
    if positions == [0, 1]:
        yield sample.with_constant(Change.DTYPE, "tensor 1 a Python complex", 1, 0.5 + 1j)


def single_precision(sample: Sample) -> Iterator[Sample]:
    if inexact_of(sample):
        yield _cast(sample, torch.float32, inexact_of(sample))


def mixed_dtypes(sample: Sample) -> Iterator[Sample]:
    """Casts all but one operand to float32. That one is also made 0-d, which promotes less."""
    positions = inexact_of(sample)
    if not positions:
        numbers = [
            i for i in arguments_of(sample)[:MAX_OPERANDS] if sample.tensors[i].dtype is torch.int64
        ]
        for position in numbers:
            yield from _whole_and_zero_dim(_cast(sample, torch.int32, [position]), position)
        return
    single = _cast(sample, torch.float32, positions)
    yield single
    other = torch.float64 if has_dtype(sample.op.device, torch.float64) else torch.float16
    for position in positions[:MAX_OPERANDS]:
        for dtype in (other, torch.int64) if len(positions) > 1 else (torch.int64,):
            yield from _whole_and_zero_dim(_cast(single, dtype, [position]), position)


def _whole_and_zero_dim(sample: Sample, position: int) -> Iterator[Sample]:
    yield sample
    if sample.tensors[position].dim() and sample.tensors[position].numel():
        yield sample.map_tensors(Change.DTYPE, "0-d", first_entry, [position])


def half_precision(sample: Sample) -> Iterator[Sample]:
    floats = [i for i, tensor in enumerate(sample.tensors) if tensor.is_floating_point()]
    for dtype in (torch.bfloat16, torch.float16):
        if any(sample.tensors[i].dtype is not dtype for i in floats):
            cast = partial(Tensor.to, dtype=dtype)
            yield sample.map_tensors(Change.DTYPE, f"all in {dtype_name(dtype)}", cast, floats)


def _cast(sample: Sample, dtype: torch.dtype, at: list[int]) -> Sample:
    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_complex():
            return tensor.to(dtype)
        return tensor.to(dtype.to_complex()) if dtype.is_floating_point else tensor.real.to(dtype)

    which = f"tensor {at[0]}" if len(at) < len(inexact_of(sample)) else "all"
    return sample.map_tensors(Change.DTYPE, f"{which} in {dtype_name(dtype)}", change, at)
