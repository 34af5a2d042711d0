"""The one comparer: structure, shape, dtype and values."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.internals.pytree import same_structure, tree_leaves
from vmap_conformance.ops.op import dtype_name

# By the size of the real dtype in bytes. Two orders of adding up differ by less; where an op
# amplifies rounding beyond this, the judge measures by how much instead of loosening it.
_TOLERANCES = {8: 1e-10, 4: 2e-5, 2: 2e-2, 1: 0.25}


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Difference(NamedTuple):
    kind: str  # structure, shape, dtype, values, or nan where that is all that differs
    text: str


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The least precise of the floating types among `dtypes`, as a real one."""
    reals = {d.to_real() for d in set(dtypes) if d.is_floating_point or d.is_complex}
    return max(reals, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def tolerance_for(precision: torch.dtype) -> Tolerance:
    limit = 3e-3 if precision is torch.float16 else _TOLERANCES[precision.itemsize]
    return Tolerance(limit, limit)


def difference(got: Any, want: Any, tolerance: Tolerance | None) -> Difference | None:
    """How `got` differs from `want`. Without a tolerance, values are not compared."""
    gots, wants = tree_leaves(got), tree_leaves(want)
    if not same_structure(got, want):
        kinds = [f"{type(tree).__name__} of {len(tree_leaves(tree))}" for tree in (got, want)]
        return Difference("structure", f"got a {kinds[0]}, wanted a {kinds[1]}")
    for index, pair in enumerate(zip(gots, wants)):
        found = _tensor_difference(*pair, tolerance)
        if found:
            where = f"output {index}: " if len(gots) > 1 else ""
            return Difference(found.kind, where + found.text)
    return None


def _tensor_difference(got: Tensor, want: Tensor, tolerance: Tolerance | None) -> Difference | None:
    if got.shape != want.shape:
        return Difference("shape", f"got shape {list(got.shape)}, wanted {list(want.shape)}")
    if got.dtype != want.dtype:
        return Difference("dtype", f"got {dtype_name(got.dtype)}, wanted {dtype_name(want.dtype)}")
    if tolerance is None or not want.numel():
        return None
    got, want = widened(got), widened(want)
    if torch.equal(got, want):
        return None
    wrong = mismatches(got, want, tolerance)
    if not wrong.any():
        return None
    errors = (got.double() - want.double()).abs().nan_to_num(torch.inf).where(wrong, -1)
    worst = tuple((errors == errors.max()).nonzero()[0].tolist())
    is_nan = bool((got.isnan() & want.isfinite())[wrong].all())
    return Difference(
        "nan" if is_nan else "values",
        f"{int(wrong.sum())} of {wrong.numel()} values differ; at {list(worst)} "
        f"got {got[worst].item():.12g}, wanted {want[worst].item():.12g}",
    )


def widened(tensor: Tensor) -> Tensor:
    """On the CPU, real, and in float64 unless it is exact."""
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
    return tensor.double() if tensor.is_floating_point() else tensor


def mismatches(got: Tensor, want: Tensor, tolerance: Tolerance) -> Tensor:
    """For widened tensors, which entries differ. NaN equals NaN."""
    if not want.is_floating_point():
        return got != want
    return ~torch.isclose(got, want, *tolerance, equal_nan=True)


def entries(tree: Any) -> Tensor:
    """All the values in a pytree, as one float64 vector."""
    return torch.cat([widened(leaf).double().flatten() for leaf in tree_leaves(tree)])


def largest(values: Tensor) -> float:
    """The largest finite magnitude, or 0."""
    return float(values.abs().nan_to_num(0, 0, 0).max()) if values.numel() else 0.0
