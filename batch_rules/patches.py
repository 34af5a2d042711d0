"""Every patch of torch's Python code. These fix what no rule for an aten op can.

`WITH_THE_RULES` is applied once and acts while the gate is open. `WITH_OUR_VMAP` is in force during
a call of `batch_rules.vmap`. tests/batch_rules/test_patches.py has a contract test for each patch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import activation, transformer
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from batch_rules import gate, gradients, internals, running_stats
from batch_rules.conditions import always, is_differentiated
from batch_rules.empty_batch import has_no_lanes, with_a_stand_in_lane
from batch_rules.gate.internals import constant_to_dynamo
from batch_rules.internals import BatchNorm, InstanceNorm, eager_transforms, masked_ops, vmap_module
from batch_rules.rules import draws
from batch_rules.rules.derivatives import masked
from batch_rules.training import (
    checkpoints,
    compiled,
    custom_ops,
    functions,
    hooks,
    native_apply,
    saved_hooks,
    tracking,
)
from batch_rules.training.internals import (
    IS_APPLY_IN_PYTHON,
    are_transforms_active,
    custom_op_autograd,
    dynamo_variables,
    redirect,
)


def _never_compile(*functions: Callable[..., Any]) -> None:
    """Compiled by itself after a graph break, one would take an eager call for a traced one."""
    for function in functions:
        if isinstance(function, FunctionType):
            internals.never_compiled(function, with_callees=True)


class FunctionPatch(NamedTuple):
    """While the gate is open, sends the calls of `owner.name` to `repair`.

    That gets torch's function first, and then the call's arguments.
    """

    owner: Any
    name: str
    repair: Callable[..., Any]
    when: Callable[..., bool] = always  # given the call's arguments; torch gets all other calls
    fixed_in: tuple[int, int] | None = None  # the release from which torch's own is right

    def apply(self) -> None:
        """For good, so only once."""
        owner, name, repair, when, fixed_in = self
        original, takes = getattr(owner, name), gate.takes
        _never_compile(repair, when)

        @internals.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if takes(name, when, args, kwargs):
                return repair(original, *args, **kwargs)
            return original(*args, **kwargs)

        # TorchScript compiles the original's source, but looks up names in the wrapper's globals.
        scope = getattr(original, "__globals__", globals())
        at_home = FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
        if fixed_in is None or fixed_in > internals.RELEASE:
            setattr(owner, name, wraps(original)(at_home))


class BodyPatch(NamedTuple):
    """As `FunctionPatch`, for a function that others bind on import. It keeps its identity."""

    owner: Any
    name: str
    repair: Callable[..., Any]
    when: Callable[..., bool] = always
    is_needed: Callable[[], bool] = are_transforms_active  # asked first, so plain code pays little

    def apply(self) -> None:
        owner, name, repair, when, is_needed = self
        _never_compile(repair, when)

        @internals.never_compiled
        def gated(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if gate.takes(name, when, args, kwargs):
                return repair(original, *args, **kwargs)
            return original(*args, **kwargs)

        redirect(getattr(owner, name), is_needed, gated)


class GlobalPatch(NamedTuple):
    """Gives a global variable of one of torch's modules another value."""

    owner: Any
    name: str
    value: Any

    def apply(self) -> None:
        setattr(self.owner, self.name, self.value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        original = getattr(self.owner, self.name)
        setattr(self.owner, self.name, self.value)
        try:
            yield
        finally:
            setattr(self.owner, self.name, original)


@contextmanager
def applied(patches: Iterable[GlobalPatch]) -> Iterator[None]:
    with ExitStack() as undo:
        for patch in patches:
            undo.enter_context(patch.applied())
        yield


def _is_misplaced(name: str, output: Any, level: int, size: int, out_dim: int | None) -> bool:
    """torch expands an unbatched output as if `out_dim` were 0, whatever it is."""
    if not out_dim or not isinstance(output, Tensor):
        return False
    return torch.compiler.is_dynamo_compiling() or not internals.is_batched_at(output, level)


def _place_output(
    remove: Callable[..., Any], name: str, output: Any, level: int, size: int, out_dim: int
) -> Any:
    return remove(name, output, level, size, 0).movedim(0, out_dim)


def _has_wrapped_weights(rnn: nn.RNNBase) -> bool:
    """On CUDA, torch reads each weight's data pointer. A transform's wrapper has none."""
    return any(map(internals.is_wrapped, internals.weights_of(rnn)))


def _is_transformed(*_: Any, **__: Any) -> bool:
    return internals.is_under_vmap() or bool(internals.derivative_modes())


def _skip_noop_cast(
    apply: Callable[..., nn.Module],
    module: nn.Module,
    cast: Callable[..., Tensor],
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    """`module.to(dtype)` sets each `.data` even if it has that dtype, which transforms refuse."""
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

_C_FOR_CUSTOM_OPS = _like(
    custom_op_autograd._C,
    is_grad_enabled=custom_ops.is_any_mode_enabled,
    _any_requires_grad=custom_ops.is_any_differentiated,
)


def _for_old_functions() -> list[BodyPatch | GlobalPatch]:
    module = torch.autograd.function
    if IS_APPLY_IN_PYTHON:
        return [BodyPatch(module.Function, "apply", functions.apply, functions.needs_repair)]
    steps = {
        "_bind_default_args": native_apply.bind_later,
        "_call_custom_function_call": native_apply.call,
    }
    if not all(hasattr(module, name) for name in steps):  # then torch goes on refusing them
        return []
    claim = GlobalPatch(module.Function, "setup_context", native_apply.ClaimedSetupContext())
    return [*(BodyPatch(module, name, repair) for name, repair in steps.items()), claim]


@cache
def _patch_dynamo_once() -> None:
    (function, tensor), stop = dynamo_variables(), compiled.break_the_graph
    FunctionPatch(function, "call_apply", stop, compiled.would_drop_backward).apply()
    name = "method_attr_requires_grad"
    FunctionPatch(tensor, name, stop, compiled.would_deny_requires_grad).apply()


@constant_to_dynamo
def _patch_dynamo() -> None:
    _patch_dynamo_once()


def _with_dynamo_patched(transform: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """When it first traces a transform, so that no other program has to import it."""
    _patch_dynamo()
    return transform(*args, **kwargs)


WITH_THE_RULES = (
    FunctionPatch(vmap_module, "_flat_vmap", with_a_stand_in_lane, has_no_lanes),
    FunctionPatch(vmap_module, "_maybe_remove_batch_dim", _place_output, _is_misplaced, (2, 14)),
    FunctionPatch(nn.RNNBase, "flatten_parameters", lambda *_: None, _has_wrapped_weights),
    FunctionPatch(nn.Module, "_apply", _skip_noop_cast, _is_transformed),
    FunctionPatch(masked_ops, "_std_var", masked.std_or_var),
    BodyPatch(  # dynamo knows this one by its identity, and else traces it into zeros
        eager_transforms,
        "_autograd_grad",
        gradients.without_a_second_graph,
        gradients.has_a_large_graph,
    ),
    *_for_old_functions(),
    GlobalPatch(custom_op_autograd, "_C", _C_FOR_CUSTOM_OPS),
    FunctionPatch(nn.modules.module, "BackwardHook", hooks.ModuleHooks, hooks.is_transformed),
    FunctionPatch(nn.Module, "_get_backward_hooks", hooks.refusing_legacy, hooks.is_batching),
    FunctionPatch(
        Tensor, "register_hook", hooks.register_at_each_level, hooks.concerns_a_transform
    ),
    FunctionPatch(vmap_module, "_flat_vmap", tracking.with_own_views, tracking.may_record),
    FunctionPatch(Tensor, "requires_grad_", tracking.mark, tracking.can_mark),
    FunctionPatch(
        torch.autograd,
        "_engine_run_backward",
        tracking.gradient_of_the_batch,
        tracking.is_within_each_lane,
    ),
    BodyPatch(
        checkpoint,
        "checkpoint",
        checkpoints.checkpoint,
        checkpoints.is_called_eagerly,
        checkpoints.is_needed,
    ),
    *(
        FunctionPatch(eager_transforms, name, saved_hooks.suspended, saved_hooks.are_active)
        for name in ("grad_and_value_impl", "_vjp_with_argnums")
    ),
    *(
        FunctionPatch(saved_tensors_hooks, name, saved_hooks.warn_instead, saved_hooks.are_refused)
        for name in ("__enter__", "__exit__")
    ),
    FunctionPatch(BatchNorm, "forward", running_stats.batch_norm, running_stats.are_in_use),
    FunctionPatch(InstanceNorm, "forward", running_stats.instance_norm, running_stats.are_in_use),
    FunctionPatch(
        vmap_module, "_flat_vmap", running_stats.in_a_scope, running_stats.starts_a_scope
    ),
    *(
        FunctionPatch(owner, name, _with_dynamo_patched, compiled.is_tracing, fixed_in)
        for owner, name, fixed_in in [
            (vmap_module, "_flat_vmap", None),
            (eager_transforms, "grad_and_value_impl", (2, 15)),
            (eager_transforms, "_vjp_with_argnums", (2, 15)),
        ]
    ),
    BodyPatch(
        nn.functional, "gumbel_softmax", draws.with_lanes_for_logits, draws.are_drawn_for_each_lane
    ),
    *(
        BodyPatch(owner, name, draws.sample_for_each_lane, draws.are_drawn_for_each_lane)
        for owner, name in [
            (distributions.utils, "_standard_normal"),
            (distributions.Cauchy, "rsample"),
            (distributions.Exponential, "rsample"),
            (distributions.Geometric, "sample"),
            (distributions.Laplace, "rsample"),
        ]
    ),
)
WITH_OUR_VMAP = (
    GlobalPatch(activation, "torch", _TORCH_FOR_ATTENTION),
    GlobalPatch(transformer, "torch", _TORCH_FOR_ATTENTION),
)
