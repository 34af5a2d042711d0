"""The further cases of an op in half precision: other scales, and float32 beside it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import torch

from vmap_conformance.checks.case import Case
from vmap_conformance.checks.derivative_cases import is_small
from vmap_conformance.checks.layout_choice import place, subsets
from vmap_conformance.checks.stack import Stack
from vmap_conformance.ops.tensors import is_finite
from vmap_conformance.samples.mutations import half
from vmap_conformance.samples.mutations.table import MUTATIONS, Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample
from vmap_conformance.transforms.forms import autograd_jacobian

# `grad_vmap` differentiates the ops that a rule calls. The other stacks run the same formulas.
_GET_OTHER_SCALES = ("vmap", "grad", "jvp", "vmap_grad", "grad_vmap")


def scaled_cases(stack: Stack, pool: Pool) -> Iterator[Case]:
    if pool.op.dtype not in half.HALF_DTYPES or "_".join(stack.names) not in _GET_OTHER_SCALES:
        return
    for sample in pool.mutants(Tier.HALF, differentiable=bool(stack.modes)):
        if half.scaled not in sample.made_by or (stack.modes and not _has_finite_gradient(sample)):
            continue
        if stack.levels:
            yield from _batched(sample, pool, sample.wrt if stack.modes else ())
        else:
            is_whole = is_small(sample, sample.wrt)
            yield Case(sample, wrt=sample.wrt, projected=not is_whole, is_rescaled=True)


def mixed_cases(pool: Pool) -> Iterator[Case]:
    """For `vmap_dtypes`. A user's wider example is cast to float16, and then also scaled."""
    samples: Iterator[Sample]
    if pool.op.dtype in half.HALF_DTYPES:
        samples = (s for s in pool.mutants(Tier.HALF) if half.scaled not in s.made_by)
    else:
        cast = [s for s in pool.mutants(Tier.FURTHER) if _has_float16(s)]
        rows = [row for row in MUTATIONS if row.tier is Tier.HALF] if cast else []
        samples = pool.mutate(cast, rows, lambda sample: not sample.eager.fails)
    return chain.from_iterable(_batched(sample, pool) for sample in samples)


def _has_finite_gradient(sample: Sample) -> bool:
    """If plain autograd overflows, there is nothing to hold a transform to."""

    def total(*tensors: torch.Tensor) -> torch.Tensor:
        return torch.stack([y.float().sum() for y in sample(*tensors)]).sum()

    with suppress(Exception):  # an error shows under the samples of ordinary scale
        return all(map(is_finite, autograd_jacobian(total, sample.wrt)(*sample.tensors)))
    return False


def _has_float16(sample: Sample) -> bool:
    return any(tensor.dtype is torch.float16 for tensor in sample.tensors)


def _batched(sample: Sample, pool: Pool, wrt: tuple[int, ...] = ()) -> Iterator[Case]:
    for subset in subsets(sample)[: pool.effort.limit(1 if wrt else 3)]:
        yield Case(sample, (place(sample, subset, size=half.LANES),), wrt)
