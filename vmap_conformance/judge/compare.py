"""The one strict comparison: structure, shape, dtype, and then each entry on its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import same_structure, tree_leaves
from vmap_conformance.ops.op import dtype_name
from vmap_conformance.ops.tensors import has_arithmetic, largest

# By the size of the real dtype in bytes. Two orders of adding up differ by less. Where an op
# amplifies rounding beyond this, an excuse measures by how much.
_RELATIVE_TOLERANCES = {8: 1e-10, 4: 2e-5, 2: 2e-2, 1: 0.25}


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Difference(NamedTuple):
    kind: str  # structure, shape, dtype, values, or nan where that is all that differs
    text: str


def tolerance_for(precision: torch.dtype) -> Tolerance:
    """Relative to each entry, down to where the dtype itself runs out of digits."""
    rtol = 3e-3 if precision is torch.float16 else _RELATIVE_TOLERANCES[precision.itemsize]
    return Tolerance(rtol, rtol * torch.finfo(precision).smallest_normal)


def difference(got: Any, want: Any, tolerance: Tolerance) -> Difference | None:
    if found := difference_in_form(got, want):
        return found
    wrong = differing(got, want, tolerance)
    return describe(got, want, wrong) if wrong.any() else None


def difference_in_form(got: Any, want: Any) -> Difference | None:
    gots, wants = tree_leaves(got), tree_leaves(want)
    if not same_structure(got, want):
        kinds = [f"{type(tree).__name__} of {len(tree_leaves(tree))}" for tree in (got, want)]
        return Difference("structure", f"got a {kinds[0]}, wanted a {kinds[1]}")
    for index, (a, b) in enumerate(zip(gots, wants)):
        where = f"output {index}: " if len(gots) > 1 else ""
        if a.shape != b.shape:
            return Difference("shape", f"{where}got shape {list(a.shape)}, wanted {list(b.shape)}")
        if a.dtype != b.dtype:
            names = dtype_name(a.dtype), dtype_name(b.dtype)
            return Difference("dtype", f"{where}got {names[0]}, wanted {names[1]}")
    return None


def are_equal(got: Any, want: Any) -> bool:
    """A shortcut for trees of one form, most of which are equal to the last bit."""

    def in_leaf(a: Tensor, b: Tensor) -> bool:
        is_simple = a.is_cpu and b.is_cpu and has_arithmetic(a.dtype)
        return torch.equal(a, b) if is_simple else torch.equal(widened(a), widened(b))

    return all(map(in_leaf, tree_leaves(got), tree_leaves(want)))


def differing(got: Any, want: Any, tolerance: Tolerance, projected: bool = False) -> Tensor:
    """For trees of one form, which of their `entries` differ. NaN equals NaN.

    The entries of a projection are random sums of the same terms, so they share one scale.
    """

    def in_leaf(got: Tensor, want: Tensor) -> Tensor:
        a, b = widened(got), widened(want)
        if not b.is_floating_point():
            return a != b
        # The parts of a complex number are as exact as its modulus is.
        size = torch.hypot(*b.unbind(-1))[..., None] if want.is_complex() else b.abs()
        size = size.new_tensor(largest(size)) if projected else size
        is_near = (a - b).abs() <= tolerance.atol + tolerance.rtol * size.nan_to_num(0, 0, 0)
        if is_near.all():
            return ~is_near
        return ~(is_near | (a == b) | (a.isnan() & b.isnan()))

    pairs = zip(tree_leaves(got), tree_leaves(want))
    return _joined([in_leaf(*pair) for pair in pairs])


def describe(got: Any, want: Any, wrong: Tensor) -> Difference:
    """Tells of the worst among the `wrong` entries, in the first output that has any."""
    gots, wants = tree_leaves(got), tree_leaves(want)
    index, mask = next(pair for pair in enumerate(by_leaf(wrong, want)) if pair[1].any())
    a, b = widened(gots[index]), widened(wants[index])
    mask = mask.reshape(b.shape)
    errors = (a.double() - b.double()).abs().nan_to_num(torch.inf).where(mask, -1)
    worst = tuple((errors == errors.max()).nonzero()[0].tolist())
    return Difference(
        "nan" if (a.isnan() & b.isfinite())[mask].all() else "values",
        f"output {index}: "
        * (len(gots) > 1)
        + f"{int(mask.sum())} of {mask.numel()} values differ; at {list(worst)} "
        f"got {a[worst].item():.12g}, wanted {b[worst].item():.12g}",
    )


def widened(tensor: Tensor) -> Tensor:
    """On the CPU, real, and in float64 unless it is exact. A complex NaN is NaN in both parts."""
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
        return parts.masked_fill(parts.isnan().any(-1, keepdim=True), torch.nan)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def entries(tree: Any) -> Tensor:
    """All the values in a pytree, as one float64 vector."""
    return _joined([widened(leaf).double() for leaf in tree_leaves(tree)])


def by_leaf(vector: Tensor, tree: Any) -> tuple[Tensor, ...]:
    """Splits a vector with an element for each of the tree's `entries`."""
    return vector.split([leaf.numel() * (1 + leaf.is_complex()) for leaf in tree_leaves(tree)])


def largest_in_leaf(tree: Any) -> Tensor:
    """For each of the tree's `entries`, the largest magnitude in its tensor."""
    parts = by_leaf(entries(tree), tree)
    return _joined([torch.full_like(part, largest(part)) for part in parts])


def is_exact(tree: Any) -> Tensor:
    """Which of the tree's `entries` are integers or booleans."""
    leaves = map(widened, tree_leaves(tree))
    return _joined([torch.full(leaf.shape, not leaf.is_floating_point()) for leaf in leaves])


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0].flatten() if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])
