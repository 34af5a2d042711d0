"""Makes a dispatcher kernel from a rule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from batch_rules import gate, internals
from batch_rules.conditions import always
from batch_rules.registry import Rule
from batch_rules.runner import Runner


def kernel_for(rule: Rule) -> Callable[..., Any]:
    """A kernel that gives the rule its calls, and the kernel registered at present the rest."""
    call_stock = internals.registered_kernel(rule.name, rule.key).call_boxed
    runner = Runner(rule)
    name, when, convention = rule.name, rule.when or always, runner.convention
    count, setting, watchers = len(internals.arguments_of(rule.op)), gate.setting, gate.watchers

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # As `gate.takes`, spelt out: most calls of common ops only pass through here.
        excluded = setting()
        is_on = excluded is not None and name not in excluded
        if is_on or watchers:
            values = args if len(args) == count else convention.flatten(args, kwargs)
            try:
                is_wanted = when(*values)
            except (RuntimeError, IndexError):  # so invalid a call is torch's to reject
                is_wanted = False
            if is_wanted and _can_be_taken(values):
                for watcher in watchers:
                    watcher.add(name)
                if is_on:
                    return runner.run(convention.bound(partial(call_stock, keys)), list(values))
        try:
            return call_stock(keys, *args, **kwargs)
        except RuntimeError:
            if (restored := convention.with_tensors_restored(args)) is None:
                raise
        return call_stock(keys, *restored, **kwargs)

    return kernel


def _can_be_taken(values: Sequence[Any]) -> bool:
    for x in values:
        if isinstance(x, Tensor) and internals.peel(x)[0].is_nested:
            return False  # every rule takes the lanes to have one shape
    return not internals.is_jit_tracing()
