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
            return _under_autocast(partial(run, keys), values, probe)
        dtypes = probe.output_dtypes(values, None)
        return _cast(run(keys, values), dtypes)

    return kernel


def _runner(rule: Rule, convention: Convention, eager: Callable[..., Any]) -> Run:
    if rule.kind is Kind.BATCHES:
        return lambda keys, values: _on_batches(rule, eager, values)
    if rule.kind is Kind.DECOMPOSES:
        return lambda keys, values: rule.function(*values)
    stock = torch.library.get_kernel(rule.op, rule.key)
    return lambda keys, values: rule.function(
        partial(convention.call, partial(stock.call_boxed, keys)), *values
    )


def _on_batches(rule: Rule, eager: Callable[..., Any], values: list[Any]) -> Any:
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
        if size is None:  # only an outer vmap batches them
            return eager(*values)
        for index in unbatched:
            value = values[index]
            values[index] = value[None] if rule.broadcasts else value.expand(size, *value.shape)
        output = rule.function(*values)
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


def _under_autocast(run: Callable[[list[Any]], Any], values: list[Any], probe: Probe) -> Any:
    """Autocast looks at the ops that a rule calls, which are not the op that the user called."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    device = tensors[0].device.type if tensors else "cpu"
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        dtypes = probe.output_dtypes(values, None)
        return _cast(run(values), dtypes)
    low = torch.get_autocast_dtype(device)
    dtypes = probe.output_dtypes(values, low)
    if dtypes[:1] != (torch.float32,):
        return _cast(run(values), dtypes)
    values = [v.float() if isinstance(v, Tensor) and v.dtype is low else v for v in values]
    with torch.autocast(device, enabled=False):
        return _cast(run(values), dtypes)
