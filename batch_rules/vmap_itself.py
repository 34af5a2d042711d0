"""Two repairs to vmap's own Python code, which no rule for an op could make."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals


def _with_a_stand_in_lane(
    flat_vmap: Callable[..., Any],
    func: Callable[..., Any],
    size: int,
    in_dims: list[int | None],
    args: list[Any],
    structure: Any,
    out_dims: Any,
    randomness: str,
    /,
    **kwargs: Any,
) -> Any:
    """Runs an empty batch as one made-up lane, and drops it from the result.

    Over a hundred rules divide by the batch size or look at the first lane. A function that
    rejects both zeros and ones, as a Cholesky factorisation does, is left to those rules.
    """
    for fill in (0, 1) if size == 0 else ():
        padded = [x if d is None else _with_lane(x, d, fill) for x, d in zip(args, in_dims)]
        # An op in the fallback may have a shape that depends on the made-up data.
        with suppress(Exception), internals.without_fallback():
            full = flat_vmap(func, 1, in_dims, padded, structure, out_dims, randomness, **kwargs)
            return _without_lane(full, out_dims)
    return flat_vmap(func, size, in_dims, args, structure, out_dims, randomness, **kwargs)


def _with_lane(empty: Tensor, dim: int, fill: int) -> Tensor:
    shape = (*empty.shape[:dim], 1, *empty.shape[dim + 1 :])
    return torch.cat([empty, empty.new_full(shape, fill)], dim)  # cat keeps it differentiable


def _without_lane(output: Any, out_dims: Any) -> Any:
    leaves, structure = internals.tree_flatten(output)
    dims = internals.broadcast_to_leaves(out_dims, structure) or out_dims  # (0,) suits one tensor
    emptied = [y if dim is None else y.narrow(dim, 0, 0) for y, dim in zip(leaves, dims)]
    return internals.tree_unflatten(emptied, structure)


def _placing_outputs(
    remove: Callable[..., Any], name: str, output: Any, level: int, size: int, out_dim: int | None
) -> Any:
    """torch expands an unbatched output as if its new dim came first, whatever `out_dim` is."""
    if out_dim and isinstance(output, Tensor):
        return remove(name, output, level, size, 0).movedim(0, out_dim)
    return remove(name, output, level, size, out_dim)


@contextmanager
def repaired() -> Iterator[None]:
    module = internals.vmap_module
    repairs: dict[str, Callable[..., Any]] = {"_flat_vmap": _with_a_stand_in_lane}
    if internals.RELEASE < (2, 14):
        repairs["_maybe_remove_batch_dim"] = _placing_outputs
    originals = {name: getattr(module, name) for name in repairs}
    for name, repair in repairs.items():
        setattr(module, name, partial(repair, originals[name]))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(module, name, original)
