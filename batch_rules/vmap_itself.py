"""Repairs to vmap's own Python code, which no rule for an op could make."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from batch_rules import internals
from batch_rules.empty_batch import with_a_stand_in_lane


def _placing_outputs(
    remove: Callable[..., Any], name: str, output: Any, level: int, size: int, out_dim: int | None
) -> Any:
    """torch expands an unbatched output as if its new dim came first, whatever `out_dim` is."""
    if out_dim and isinstance(output, Tensor):
        return remove(name, output, level, size, 0).movedim(0, out_dim)
    return remove(name, output, level, size, out_dim)


@contextmanager
def repaired() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_wrapping("_flat_vmap", with_a_stand_in_lane))
        if internals.RELEASE < (2, 14):
            stack.enter_context(_wrapping("_maybe_remove_batch_dim", _placing_outputs))
        yield


@contextmanager
def _wrapping(name: str, repair: Callable[..., Any]) -> Iterator[None]:
    """If someone has wrapped it again meanwhile, theirs stays, and ours passes calls through."""
    module, is_on = internals.vmap_module, True
    original = getattr(module, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return repair(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    setattr(module, name, wrapper)
    try:
        yield
    finally:
        is_on = False
        if getattr(module, name) is wrapper:
            setattr(module, name, original)
