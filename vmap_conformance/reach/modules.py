"""The public functions that each module of torch.nn calls."""

import inspect
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vmap_conformance._torch.call_watch import watching_calls
from vmap_conformance._torch.module_db import module_calls
from vmap_conformance._torch.overloads import overloads_of
from vmap_conformance.knowledge.name_keys import packet_of
from vmap_conformance.reach.public_names import public_functions

_CALL = re.compile(r"\b(F|torch|input)\.(\w+)\(")


def spellings_by_module(known: Collection[str]) -> dict[str, set[str]]:
    """The functions in `known` that each module calls.

    Any other function counts as those in `known` that are named after its aten ops.
    """
    seen = _seen_in_runs(known)
    found = {}
    for name, cls in vars(nn).items():
        if inspect.isclass(cls) and issubclass(cls, nn.Module):
            final = getattr(cls, "cls_to_become", None) or cls  # as a lazy module does
            found[f"nn.{name}"] = seen.get(final) or _named_in_source(final) & set(known)
    return found


def _seen_in_runs(known: Collection[str]) -> dict[type, set[str]]:
    by_identity, by_packet = defaultdict(set), defaultdict(set)
    for spelling, function in public_functions().items():
        if spelling in known:
            by_identity[id(function)].add(spelling)
            by_packet[packet_of(spelling)].add(spelling)

    seen: dict[type, set[str]] = defaultdict(set)
    running: list[type] = []  # outermost first

    def note(function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        called = by_identity[id(function)]
        if inspect.isfunction(function) and not called:
            overloads = overloads_of(proceed).outermost
            called = set().union(*(by_packet[packet_of(name)] for name in overloads))
        for cls in running:
            seen[cls] |= called
        return proceed()

    def leave(*_: object) -> None:
        running.pop()

    with (
        warnings.catch_warnings(action="ignore"),
        register_module_forward_pre_hook(lambda module, _: running.append(type(module))),
        register_module_forward_hook(leave, always_call=True),
    ):
        for call in module_calls():
            with suppress(Exception), watching_calls(note, look_inside=True):
                call()
    return dict(seen)


def _named_in_source(cls: Any) -> set[str]:
    """For a module that torch has no samples of. Those are thin wrappers of a function."""
    calls = _CALL.findall(inspect.getsource(cls.forward))
    return {f"{'Tensor' if owner == 'input' else owner}.{name}" for owner, name in calls}
