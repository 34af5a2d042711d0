"""Turns the rules on and off, for the whole process."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase

import torch

from batch_rules import internals, kernels, patches
from batch_rules.rules import RULES

_lock = threading.RLock()
_requests: list[frozenset[str]] = []  # for each `install` in force, the rules that it excludes
_installed: frozenset[str] | None = None  # the rules left out at present; None if all are off
_undo = ExitStack()


def install(exclude: Iterable[str] = ()) -> None:
    """Turns the rules on. Calls nest: each needs its own `uninstall`.

    `exclude` names overloads to leave to torch, as `aten::histc` or `aten::embedding*`.
    """
    request = _rules_matching(exclude)
    with _lock:
        _requests.append(request)
        _apply()


def uninstall() -> None:
    """Undoes the latest `install`. The last restores torch's own kernels; any more do nothing."""
    with _lock:
        del _requests[-1:]
        _apply()


@contextmanager
def enabled(exclude: Iterable[str] = ()) -> Iterator[None]:
    """The rules are on inside the block, but for those in `exclude`. It is also a decorator."""
    install(exclude)
    try:
        yield
    finally:
        uninstall()


def covers(overload: str) -> bool:
    """Whether the rules take over an overload, named as in `aten::index_fill.int_Tensor`."""
    return any(rule.is_needed() and overload in (rule.name, *rule.avoids) for rule in RULES)


def _rules_matching(patterns: Iterable[str]) -> frozenset[str]:
    """An op's name without an overload stands for all its overloads."""
    names: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {
            rule.name
            for rule in RULES
            for name in (rule.name, *rule.avoids)
            if fnmatchcase(name, pattern) or fnmatchcase(name.partition(".")[0], pattern)
        }
        if not matches:
            raise ValueError(
                f"batch_rules has no rule for {pattern!r}; names look like aten::histc"
            )
        names |= matches
    return frozenset(names)


def _apply() -> None:
    global _installed, _undo
    wanted = frozenset[str]().union(*_requests) if _requests else None
    if wanted != _installed:
        _undo.close()
        _installed = None
        if wanted is not None:
            _undo, _installed = _register_all_but(wanted), wanted


def _register_all_but(excluded: frozenset[str]) -> ExitStack:
    internals.finish_torchs_registrations()
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        undo.callback(internals.destroy, library)
        for rule in RULES:
            if rule.is_needed() and rule.name not in excluded:
                internals.register(library, rule.name, rule.key, kernels.kernel_for(rule))
        undo.enter_context(patches.applied(patches.WITH_THE_RULES))
        return undo.pop_all()
