"""torch's pytree functions, with shortcuts for the leaves and sequences that most trees are."""

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "deep_leaves",
    "deep_map",
    "same_structure",
    "tensors_in",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
]
_LEAVES = frozenset([Tensor, int, float, bool, str, type(None)])


def tree_leaves(tree: Any) -> list[Any]:
    if type(tree) in _LEAVES:
        return [tree]
    if type(tree) in (tuple, list):
        return [leaf for branch in tree for leaf in tree_leaves(branch)]
    return _pytree.tree_leaves(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if type(tree) in _LEAVES:
        return function(tree, *others)
    if type(tree) is tuple:
        return tuple(tree_map(function, *branches) for branches in zip(tree, *others, strict=True))
    if type(tree) is list:
        return [tree_map(function, *branches) for branches in zip(tree, *others, strict=True)]
    return _pytree.tree_map(function, tree, *others)


def same_structure(a: Any, b: Any) -> bool:
    if type(a) is type(b) and type(a) in (tuple, list):
        return len(a) == len(b) and all(map(same_structure, a, b))
    return type(a) is type(b) is Tensor or tree_flatten(a)[1] == tree_flatten(b)[1]


def deep_leaves(tree: Any) -> list[Any]:
    """As `tree_leaves`, but it also opens dataclasses that are not registered as pytree nodes."""
    return [
        inner
        for leaf in tree_leaves(tree)
        for inner in (deep_leaves(fields_of(leaf)) if fields_of(leaf) else [leaf])
    ]


def deep_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """As `tree_map`, over the leaves of `deep_leaves`."""

    def visit(leaf: Any) -> Any:
        if not fields_of(leaf):
            return function(leaf)
        twin = copy.copy(leaf)  # not `replace`, which would run __post_init__ again
        for name, value in fields_of(leaf).items():
            object.__setattr__(twin, name, deep_map(function, value))
        return twin

    return tree_map(visit, tree)


def fields_of(value: Any) -> dict[str, Any]:
    """Empty unless `value` is an instance of a dataclass."""
    if type(value) in _LEAVES or isinstance(value, Tensor | type) or not is_dataclass(value):
        return {}
    return {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
