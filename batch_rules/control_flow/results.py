"""Puts the results of several runs together, in the order of their lanes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batch_rules.internals import broadcast_to_leaves, tree_flatten, tree_unflatten


class Part(NamedTuple):
    lanes: Sequence[int]
    output: Any  # with the lanes in `out_dims`


def stacked(lanes: Sequence[int], outputs: Sequence[Any], out_dims: Any) -> Part:
    """Makes one part of the outputs of lanes that ran apart."""
    return Part(lanes, _combine(lanes, outputs, out_dims, are_lanes=True))


def in_order(parts: Sequence[Part], out_dims: Any) -> Any:
    if len(parts) == 1:
        return parts[0].output
    names = [part.lanes[0] for part in parts]
    joined = _combine(names, [part.output for part in parts], out_dims, are_lanes=False)
    lanes = [lane for part in parts for lane in part.lanes]
    if lanes == sorted(lanes):
        return joined
    order = torch.tensor(lanes, device="cpu").argsort()
    leaves, structure = tree_flatten(joined)
    ordered = [
        y if dim is None else y.index_select(dim, order.to(y.device))
        for y, dim in zip(leaves, _dims_of(joined, structure, out_dims))
    ]
    return tree_unflatten(ordered, structure)


def _combine(names: Sequence[int], outputs: Sequence[Any], out_dims: Any, are_lanes: bool) -> Any:
    """`names` has a lane of each output, for errors."""
    rows, structures = zip(*map(_flatten, outputs))
    for name, structure in zip(names, structures):
        if structure is not structures[0] and structure != structures[0]:
            raise _unstackable(names[0], _sketch(structures[0]), name, _sketch(structure))
    dims = _dims_of(outputs[0], structures[0], out_dims)
    leaves = [
        _common(names, column) if dim is None else _join(names, column, dim, are_lanes)
        for column, dim in zip(zip(*rows), dims)
    ]
    return tree_unflatten(leaves, structures[0])


def _flatten(output: Any) -> tuple[list[Any], Any]:
    """A pytree costs more to flatten than a small lane does to run."""
    return ([output], _LEAF) if isinstance(output, Tensor) else tree_flatten(output)


_LEAF = tree_flatten(0)[1]


def _dims_of(output: Any, structure: Any, out_dims: Any) -> list[int | None]:
    if isinstance(output, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return list(out_dims)
    dims = broadcast_to_leaves(out_dims, structure)
    if dims is None:
        raise ValueError(
            f"batch_rules.vmap: out_dims={out_dims} is not compatible with the structure of the "
            f"outputs, {_sketch(structure)}"
        )
    return dims


def _join(names: Sequence[int], column: Sequence[Any], dim: int, are_lanes: bool) -> Tensor:
    for y in column:
        if not isinstance(y, Tensor):
            raise ValueError(
                f"vmap(fn, ...): `fn` must only return Tensors, got type {type(y)}. For an output "
                "that all lanes share, set out_dims to None (refused by batch_rules)"
            )
    shapes = [y.shape if are_lanes else _without(y.shape, dim) for y in column]
    for name, shape in zip(names, shapes):
        if shape != shapes[0]:
            raise _unstackable(names[0], f"shape {list(shapes[0])}", name, f"shape {list(shape)}")
    return torch.stack(list(column), dim) if are_lanes else torch.cat(list(column), dim)


def _without(shape: torch.Size, dim: int) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(shape) if index != dim % len(shape))


def _common(names: Sequence[int], column: Sequence[Any]) -> Any:
    for name, y in zip(names, column):
        if not _are_same(y, column[0]):
            raise ValueError(
                f"batch_rules.vmap: out_dims is None for an output that differs between lanes "
                f"{names[0]} and {name}"
            )
    return column[0]


def _are_same(x: Any, y: Any) -> bool:
    if x is y:
        return True
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return type(x) is type(y) and bool(x == y or (x != x and y != y))
    return x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all())


def _sketch(structure: Any) -> str:
    return repr(tree_unflatten([...] * structure.num_leaves, structure)).replace("Ellipsis", "*")


def _unstackable(lane: int, gave: str, other_lane: int, other_gave: str) -> RuntimeError:
    return RuntimeError(
        f"batch_rules.vmap cannot stack the results: lane {lane} returned {gave}, but lane "
        f"{other_lane} returned {other_gave}. Pad or reduce them to one shape and structure."
    )
