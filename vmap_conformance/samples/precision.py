"""Finds the coarsest dtype that a call computes in, which may be none of its inputs' dtypes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.dispatch import KernelCall
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.tensors import is_inexact


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The least precise of the floating types among `dtypes`, as a real one."""
    reals = {d.to_real() for d in set(dtypes) if d.is_floating_point or d.is_complex}
    return max(reals, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def computed_in(
    inputs: Sequence[Tensor], calls: Iterable[KernelCall], outputs: Sequence[Tensor]
) -> torch.dtype:
    """The coarsest dtype on any path from an input to an output.

    A float32 constant lies on no such path: it is the same number whatever the transform.
    """
    along_path = {_memory(x): coarsest([x.dtype]) for x in _inexact(inputs)}
    for call in calls:
        operands = _inexact((call.args, call.kwargs))
        behind = [along_path[_memory(x)] for x in operands if _memory(x) in along_path]
        for result in _inexact(call.output) if behind else ():
            hidden = [torch.float32] * _seems_narrowed(call, operands, result)
            along_path[_memory(result)] = coarsest([*behind, result.dtype, *hidden])
    reached = [along_path.get(_memory(y), torch.float64) for y in _inexact(outputs)]
    return coarsest([*reached, *(tensor.dtype for tensor in (*inputs, *outputs))])


def _inexact(tree: Any) -> list[Tensor]:
    dense = (t for t in tensors_in(tree) if t.layout is torch.strided and not t.is_meta)
    return [t for t in dense if is_inexact(t) and t.numel()]


def _memory(tensor: Tensor) -> int:
    """Shared by views, so that a write to a slice reaches the whole."""
    return id(tensor.untyped_storage())


def _seems_narrowed(call: KernelCall, operands: Sequence[Tensor], result: Tensor) -> bool:
    """A custom kernel is opaque, but float64 results that fill just 24 bits give it away."""

    def fits(tensor: Tensor, dtype: torch.dtype) -> bool:
        return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)

    if getattr(call.kernel, "namespace", "aten") == "aten" or result.dtype is not torch.float64:
        return False
    wide = [x for x in operands if x.dtype is torch.float64]
    is_given_more = any(not fits(x, torch.float32) for x in wide)
    return is_given_more and fits(result, torch.float32) and not fits(result, torch.float16)
