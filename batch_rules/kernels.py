"""Makes a dispatcher kernel from a rule."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.calling import Convention
from batch_rules.internals import below_this_level, current_level, unwrap, wrap
from batch_rules.probe import Dtypes, Probe
from batch_rules.registry import Kind, Rule

Stock = Callable[..., Any]  # the kernel that a rule replaces, taking its arguments as a rule does


class Refusal(RuntimeError):
    """For a call that torch would get wrong in silence, and that no rule can get right."""

    def __init__(self, what: str) -> None:
        super().__init__(f"Batching rule not implemented for {what} (refused by batch_rules)")


def kernel_for(rule: Rule) -> Callable[..., Any]:
    convention = Convention(rule.op)
    eager = partial(convention.call, rule.op)
    probe = Probe(eager, rule.written)
    stock_kernel = torch.library.get_kernel(rule.op, rule.key)
    # Where a rule fills a gap, torch's kernel is the slow loop, which is right if it runs at all.
    can_start_over = not (rule.repairs or rule.written)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        values = convention.flatten(args, kwargs)
        if torch.jit.is_tracing() or (rule.when and not _accepts(rule.when, values)):
            return stock_kernel.call_boxed(keys, *args, **kwargs)
        if internals.is_autocast_on():
            values, dtypes = _as_autocast_would(rule, values, probe)
        else:
            dtypes = probe.output_dtypes(values, None)
        stock = partial(convention.call, partial(stock_kernel.call_boxed, keys))
        try:
            return _cast(_run(rule, eager, stock, values), dtypes)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, Refusal) or not can_start_over:
                raise
        return stock_kernel.call_boxed(keys, *args, **kwargs)

    return kernel


def _accepts(when: Callable[..., bool], values: list[Any]) -> bool:
    """A call so invalid that the condition itself raises is torch's to reject."""
    with suppress(RuntimeError, IndexError):
        return when(*values)
    return False


def _run(rule: Rule, eager: Callable[..., Any], stock: Stock, values: list[Any]) -> Any:
    if rule.kind is Kind.BATCHES:
        return _with_batch_rule(rule, eager, values)
    if rule.kind is Kind.DECOMPOSES:
        return rule.function(*values)
    return rule.function(stock, *values)


def _with_batch_rule(rule: Rule, eager: Callable[..., Any], values: list[Any]) -> Any:
    output = on_batches(rule.function, values, rule.broadcasts, "" if rule.repairs else rule.name)
    if output is not None:
        return output
    with below_this_level():
        return eager(*values)


def on_batches(
    function: Callable[..., Any], values: list[Any], broadcasts: bool = False, needs_lanes: str = ""
) -> Any:
    """Calls `function` on the innermost vmap's batches. None if only outer ones batch anything.

    `needs_lanes` names an op for which to refuse an empty batch.
    """
    level = current_level()
    size = None
    unbatched = []
    with below_this_level():
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                batch, dim = unwrap(value, level)
                if dim is None:
                    unbatched.append(index)
                else:
                    values[index] = batch = batch.movedim(dim, 0) if dim else batch
                    size, device = batch.shape[0], batch.device
        if size is None:
            return None
        if size == 0 and needs_lanes:
            raise Refusal(f"{needs_lanes} with no lanes")
        for index in unbatched:
            value = values[index]
            if value.is_cpu and not value.dim():  # any device takes these, but not with a lane
                value = value.to(device)
            values[index] = value[None] if broadcasts else value.expand(size, *value.shape)
        output = function(*values)
        if isinstance(output, Tensor):
            return _as_lanes(output, size, level)
        return tuple(None if y is None else _as_lanes(y, size, level) for y in output)


def _as_lanes(batch: Tensor, size: int, level: int) -> Tensor:
    return wrap(batch, 0, level) if batch.shape[0] == size else batch.squeeze(0)


def _cast(output: Any, dtypes: Dtypes) -> Any:
    if not dtypes:
        return output
    if isinstance(output, Tensor):
        return output if output.dtype is dtypes[0] else output.to(dtypes[0])
    if not isinstance(output, tuple):
        return output
    return tuple(_cast(y, (dtype,)) if dtype else y for y, dtype in zip(output, dtypes))


def _as_autocast_would(rule: Rule, values: list[Any], probe: Probe) -> tuple[list[Any], Dtypes]:
    """Autocast looks at the ops that the rule calls, not at the op that the user called."""
    device = next((value.device.type for value in values if isinstance(value, Tensor)), "cpu")
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return values, probe.output_dtypes(values, None)
    dtypes = probe.output_dtypes(values, torch.get_autocast_dtype(device))
    precision = dtypes[0].to_real() if dtypes and dtypes[0] else torch.bool
    if precision.is_floating_point and internals.has_autocast_policy(rule.op, device):
        values = [value.to(precision) if _is_eligible(value) else value for value in values]
    return values, dtypes


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 8
