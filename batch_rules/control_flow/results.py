"""Puts the results of several runs together, in the order of their lanes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batch_rules.internals import broadcast_to_leaves, tree_flatten, tree_unflatten

_LEAF = tree_flatten(0)[1]
_LARGE_LANE = 2048  # entries from which a view of each lane costs less than a second copy of all

Join = Callable[[list[Tensor], int], Tensor]


class Part(NamedTuple):
    lanes: Sequence[int]
    output: Any  # with the lanes in `out_dims`


def stacked(lanes: Sequence[int], outputs: Sequence[Any], out_dims: Any) -> Part:
    """Makes one part of the outputs of lanes that ran apart."""

    def stack(column: list[Tensor], dim: int) -> Tensor:
        _require_one_shape(lanes, [y.shape for y in column])
        return torch.stack(column, dim)

    return Part(lanes, _combine(lanes, list(outputs), out_dims, stack))


def in_order(parts: list[Part], out_dims: Any) -> Any:
    """It empties `parts`, so that each tensor is freed once it has been copied."""
    if len(parts) == 1:
        return parts.pop().output
    names = [part.lanes[0] for part in parts]
    lanes = [lane for part in parts for lane in part.lanes]
    order = sorted(range(len(lanes)), key=lanes.__getitem__)
    index = None if lanes == sorted(lanes) else torch.tensor(order, device="cpu")

    def interleave(column: list[Tensor], dim: int) -> Tensor:
        shapes = [y.select(dim, 0).shape for y in column]
        _require_one_shape(names, shapes)
        if index is None:
            return torch.cat(column, dim)
        if shapes[0].numel() < _LARGE_LANE:
            return torch.cat(column, dim).index_select(dim, index.to(column[0].device))
        return _stack_large([lane for y in column for lane in y.unbind(dim)], order, dim)

    outputs = [part.output for part in parts]
    parts.clear()
    return _combine(names, outputs, out_dims, interleave)


def _stack_large(lanes: list[Tensor], order: list[int], dim: int) -> Tensor:
    """The gradient of a weight comes transposed, and is copied far faster if it stays so."""
    if dim == 0 and lanes[0].dim() == 2 and lanes[0].stride(0) == 1:
        return torch.stack([lanes[i].mT for i in order]).mT
    return torch.stack([lanes[i] for i in order], dim)


def _combine(names: Sequence[int], outputs: list[Any], out_dims: Any, join: Join) -> Any:
    """`names` has a lane of each output, for errors. `outputs` is emptied."""
    rows, structures = zip(*map(_flatten, outputs))
    first = structures[0]
    for name, structure in zip(names, structures):
        if structure is not first and structure != first:
            raise _unstackable(names[0], _sketch(first), name, _sketch(structure))
    columns = [list(column) for column in zip(*rows)]
    outputs.clear()
    del rows
    leaves = []
    for column, dim in zip(columns, _dims_of(first, out_dims)):
        leaves.append(_common(names, column) if dim is None else join(_tensors(column), dim))
        column.clear()
    return tree_unflatten(leaves, first)


def _flatten(output: Any) -> tuple[list[Any], Any]:
    """A pytree costs more to flatten than a small lane does to run."""
    return ([output], _LEAF) if isinstance(output, Tensor) else tree_flatten(output)


def _dims_of(structure: Any, out_dims: Any) -> list[int | None]:
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return list(out_dims)
    dims = broadcast_to_leaves(out_dims, structure)
    if dims is None:
        raise ValueError(
            f"batch_rules.vmap: out_dims={out_dims} is not compatible with the structure of the "
            f"outputs, {_sketch(structure)}"
        )
    return dims


def _tensors(column: list[Any]) -> list[Tensor]:
    for y in column:
        if not isinstance(y, Tensor):
            raise ValueError(
                f"vmap(fn, ...): `fn` must only return Tensors, got type {type(y)}. For an output "
                "that all lanes share, set out_dims to None (refused by batch_rules)"
            )
    return column


def _require_one_shape(names: Sequence[int], shapes: Sequence[torch.Size]) -> None:
    for name, shape in zip(names, shapes):
        if shape != shapes[0]:
            raise _unstackable(names[0], f"shape {list(shapes[0])}", name, f"shape {list(shape)}")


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
