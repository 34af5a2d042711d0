"""Makes a dispatcher kernel from a rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.calling import Convention
from batch_rules.internals import below_this_level, current_level, unwrap, wrap
from batch_rules.probe import Dtypes, Probe
from batch_rules.registry import Kind, Rule

Run = Callable[[Any, list[Any]], Any]  # given the dispatch keys and the arguments


def kernel_for(rule: Rule) -> Callable[..., Any]:
    convention = Convention(rule.op)
    eager = partial(convention.call, rule.op)
    probe = Probe(eager)
    run = _runner(rule, convention, eager)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        values = convention.flatten(args, kwargs)
        if internals.is_autocast_on():
            values, dtypes = _as_autocast_would(rule, values, probe)
        else:
            dtypes = probe.output_dtypes(values, None)
        return _cast(run(keys, values), dtypes)

    return kernel


def _runner(rule: Rule, convention: Convention, eager: Callable[..., Any]) -> Run:
    if rule.kind is Kind.BATCHES:
        return lambda keys, values: _with_batch_rule(rule, eager, values)
    if rule.kind is Kind.DECOMPOSES:
        return lambda keys, values: rule.function(*values)
    stock = torch.library.get_kernel(rule.op, rule.key)
    return lambda keys, values: rule.function(
        partial(convention.call, partial(stock.call_boxed, keys)), *values
    )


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
                    size = batch.shape[0]
        if size is None:
            return None
        if size == 0 and needs_lanes:
            raise RuntimeError(f"Batching rule not implemented for {needs_lanes} with no lanes")
        for index in unbatched:
            value = values[index]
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
