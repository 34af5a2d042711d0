"""torch's pytree functions, with shortcuts for the tensors and tuples that most trees are."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils import _pytree
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["same_structure", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]


def tree_leaves(tree: Any) -> list[Any]:
    if type(tree) is Tensor:
        return [tree]
    if type(tree) is tuple:
        return [leaf for branch in tree for leaf in tree_leaves(branch)]
    return _pytree.tree_leaves(tree)


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if type(tree) is Tensor:
        return function(tree, *others)
    if type(tree) is tuple:
        return tuple(tree_map(function, *branches) for branches in zip(tree, *others, strict=True))
    return _pytree.tree_map(function, tree, *others)


def same_structure(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(same_structure, a, b))
    return type(a) is type(b) is Tensor or tree_flatten(a)[1] == tree_flatten(b)[1]
