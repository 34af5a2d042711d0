"""Keeps a few entries of a large result. Repro scripts copy this, as they do `forms`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.transforms.forms import Fn


def excerpted(fn: Fn, entries: Sequence[Any]) -> Fn:
    """For each tensor of the result, None or the flat indices to keep. It keeps its rank."""

    def run(*args: Any) -> Any:
        pending = iter(entries)
        return tree_map(lambda y: y if (at := next(pending)) is None else y.take(at), fn(*args))

    return run
