"""Follows a branch on which the lanes of an enclosing `torch.vmap` disagree.

That vmap cannot be split. So its lanes are taken out of the arguments, mapped over by a vmap that
can, and put back into the results.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batch_rules.control_flow import internals
from batch_rules.control_flow.batch import Batch
from batch_rules.control_flow.following import in_progress
from batch_rules.internals import tree_flatten, tree_unflatten, unwrap, wrap


def reachable_level(batch: Batch) -> int | None:
    """The innermost vmap over the arguments, if it is torch's and only vmaps lie within it."""
    tensors = [x for x in batch.leaves if isinstance(x, Tensor)]
    level = max((level for x in tensors for level in internals.batch_levels(x)), default=None)
    if level is None or level in in_progress.runs or not internals.has_only_vmaps_within(level):
        return None
    return level


def over_outer_lanes(
    evaluate: Callable[[Batch], Any], batch: Batch, level: int, vmap: Callable[..., Any]
) -> Any:
    pairs = [unwrap(x, level) if isinstance(x, Tensor) else (x, None) for x in batch.leaves]
    leaves, dims = zip(*pairs)
    outputs: list[Any] = []
    structure: Any = None

    def one_outer_lane(*leaves: Any) -> list[Tensor]:
        nonlocal outputs, structure
        outputs, structure = tree_flatten(evaluate(replace(batch, leaves=list(leaves))))
        return [y for y in outputs if isinstance(y, Tensor)]

    # The enclosing vmap is still in force, and alone decides how its lanes draw.
    stacks = iter(vmap(one_outer_lane, dims, randomness="same")(*leaves))
    results = [_own_lane(next(stacks), level) if isinstance(y, Tensor) else y for y in outputs]
    return tree_unflatten(results, structure)


def _own_lane(stack: Tensor, level: int) -> Tensor:
    """By indexing, since the function may have captured another tensor of that level."""
    with internals.on_plain_tensors():
        lane = wrap(torch.arange(len(stack), device=stack.device)[:, None], 0, level)
    return stack.index_select(0, lane)[0]
