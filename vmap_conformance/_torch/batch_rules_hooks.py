"""The private parts of batch_rules that `audit` uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

from batch_rules import switch, vmap
from vmap_conformance._torch.hooks import TransformCall, VmapCall, replacing
from vmap_conformance._torch.pytree import tree_flatten


def are_rules_on() -> bool:
    return switch._installed is not None


def intercepting_their_vmap(
    around: Callable[[Callable[[], Any], TransformCall], Any],
) -> AbstractContextManager[None]:
    """Reports a call of `batch_rules.vmap` as one call, however often it runs `torch.vmap`."""

    def hook(evaluate: Callable[..., Any], task: Any, batch: Any, *more: Any) -> Any:
        @wraps(task.func)
        def func(*leaves: Any) -> Any:
            return batch.call(task.func, leaves)

        leaves, dims = list(batch.leaves), list(batch.dims)
        structure = tree_flatten([0] * len(leaves))[1]
        options = task.randomness, partial(vmap, chunk_size=task.chunk_size)
        call = VmapCall(func, batch.size, dims, leaves, structure, task.out_dims, {}, *options)
        return around(partial(evaluate, task, batch, *more), call)

    return replacing("batch_rules.control_flow.schedule", "evaluate", hook)
