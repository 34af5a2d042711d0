"""Every patch of torch's Python code. These fix what no rule for an aten op can.

`WITH_THE_RULES` is in force while the rules are on, and `WITH_OUR_VMAP` during a call of
`batch_rules.vmap`. tests/batch_rules/test_patches.py has a contract test for each patch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import activation, transformer
from torch.overrides import TorchFunctionMode

from batch_rules import internals
from batch_rules.conditions import is_differentiated
from batch_rules.empty_batch import with_a_stand_in_lane
from batch_rules.internals import masked_ops, vmap_module
from batch_rules.rules.derivatives import masked


class FunctionPatch(NamedTuple):
    """Sends the calls of `owner.name` to `repair`, which gets torch's function first."""

    owner: Any
    name: str
    repair: Callable[..., Any]
    fixed_in: tuple[int, int] | None = None  # the release from which torch's own is right

    @contextmanager
    def applied(self) -> Iterator[None]:
        """If someone wraps the function again meanwhile, theirs stays and ours does nothing."""
        owner, name, repair, fixed_in = self
        original, is_on = getattr(owner, name), True

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return repair(original, *args, **kwargs) if is_on else original(*args, **kwargs)

        if fixed_in is None or fixed_in > internals.RELEASE:
            setattr(owner, name, wrapper)
        try:
            yield
        finally:
            is_on = False
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)


class GlobalPatch(NamedTuple):
    """Gives a global variable of one of torch's modules another value."""

    owner: ModuleType
    name: str
    value: Any

    @contextmanager
    def applied(self) -> Iterator[None]:
        original = getattr(self.owner, self.name)
        setattr(self.owner, self.name, self.value)
        try:
            yield
        finally:
            setattr(self.owner, self.name, original)


@contextmanager
def applied(patches: Iterable[FunctionPatch | GlobalPatch]) -> Iterator[None]:
    with ExitStack() as undo:
        for patch in patches:
            undo.enter_context(patch.applied())
        yield


def _place_output(
    remove: Callable[..., Any], name: str, output: Any, level: int, size: int, out_dim: int | None
) -> Any:
    """torch expands an unbatched output as if `out_dim` were 0, whatever it is."""
    if out_dim and isinstance(output, Tensor):
        return remove(name, output, level, size, 0).movedim(0, out_dim)
    return remove(name, output, level, size, out_dim)


def _flatten_plain_weights(flatten: Callable[..., None], rnn: nn.RNNBase) -> None:
    """On CUDA, torch reads each weight's data pointer. A transform's wrapper has none."""
    if not any(map(internals.is_wrapped, internals.weights_of(rnn))):
        flatten(rnn)


def _skip_noop_cast(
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


class HiddenMode(TorchFunctionMode):
    """A mode that torch's attention modules do not notice, given `WITH_OUR_VMAP`.

    In eval mode they use fused kernels unless a mode is active, and `batch_rules.vmap` always has
    one. The two paths give different results for padding, an additive mask and autocast.
    """


def _has_torch_function(operands: Sequence[Any]) -> bool:
    # Under a derivative the fused path must stay off, and a batched tensor hides `requires_grad`.
    if torch.compiler.is_dynamo_compiling() or is_differentiated(*operands):
        return torch.overrides.has_torch_function(operands)
    with ExitStack() as stack:
        while isinstance(internals.current_mode(), HiddenMode):
            stack.enter_context(internals.without_current_mode())
        return torch.overrides.has_torch_function(operands)


def _like(module: ModuleType, **replaced: Any) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(replaced, __getattr__=partial(getattr, module))
    return copy


# Only the attention modules get this, since other code needs `has_torch_function` to reach a mode.
_TORCH_FOR_ATTENTION = _like(
    torch, overrides=_like(torch.overrides, has_torch_function=_has_torch_function)
)

WITH_THE_RULES = (
    FunctionPatch(vmap_module, "_flat_vmap", with_a_stand_in_lane),
    FunctionPatch(vmap_module, "_maybe_remove_batch_dim", _place_output, fixed_in=(2, 14)),
    FunctionPatch(nn.RNNBase, "flatten_parameters", _flatten_plain_weights),
    FunctionPatch(nn.Module, "_apply", _skip_noop_cast),
    FunctionPatch(masked_ops, "_std_var", masked.std_or_var),
)
WITH_OUR_VMAP = (
    GlobalPatch(activation, "torch", _TORCH_FOR_ATTENTION),
    GlobalPatch(transformer, "torch", _TORCH_FOR_ATTENTION),
)
