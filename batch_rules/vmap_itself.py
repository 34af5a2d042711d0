"""Repairs to torch's own Python code, which no rule for an op could make."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from batch_rules import internals
from batch_rules.empty_batch import with_a_stand_in_lane
from batch_rules.internals import vmap_module
from batch_rules.rules.derivatives import masked
from batch_rules.rules.derivatives.internals import MASKED_STD_OR_VAR


def _placing_outputs(
    remove: Callable[..., Any], name: str, output: Any, level: int, size: int, out_dim: int | None
) -> Any:
    """torch expands an unbatched output as if its new dim came first, whatever `out_dim` is."""
    if out_dim and isinstance(output, Tensor):
        return remove(name, output, level, size, 0).movedim(0, out_dim)
    return remove(name, output, level, size, out_dim)


def _flattening_plain_weights(flatten: Callable[..., None], rnn: nn.RNNBase) -> None:
    """On CUDA it reads the address of each weight, which one that a transform wraps has not."""
    if not any(map(internals.is_wrapped, internals.weights_of(rnn))):
        flatten(rnn)


def _skipping_idle_casts(
    apply: Callable[..., nn.Module],
    module: nn.Module,
    cast: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    """`module.to(dtype)` sets each `.data` even if it has that dtype, which transforms refuse."""
    if internals.is_under_vmap() or internals.derivative_modes():
        state = [*module.parameters(), *module.buffers()]
        if state and all(internals.peel(cast(x))[0] is internals.peel(x)[0] for x in state):
            return module
    return apply(module, cast, *args, **kwargs)


@contextmanager
def repaired() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_wrapping(vmap_module, "_flat_vmap", with_a_stand_in_lane))
        stack.enter_context(_wrapping(nn.RNNBase, "flatten_parameters", _flattening_plain_weights))
        stack.enter_context(_wrapping(*MASKED_STD_OR_VAR, masked.std_or_var))
        stack.enter_context(_wrapping(nn.Module, "_apply", _skipping_idle_casts))
        if internals.RELEASE < (2, 14):
            stack.enter_context(_wrapping(vmap_module, "_maybe_remove_batch_dim", _placing_outputs))
        yield


@contextmanager
def _wrapping(owner: Any, name: str, repair: Callable[..., Any]) -> Iterator[None]:
    """If someone has wrapped it again meanwhile, theirs stays, and ours passes calls through."""
    original, is_on = getattr(owner, name), True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return repair(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_on = False
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
