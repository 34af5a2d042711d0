"""Turns the rules on and off, for the whole process."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from batch_rules import internals, kernels, vmap_itself
from batch_rules.rules import RULES

_lock = threading.RLock()
_depth = 0
_undo = ExitStack()


def install() -> None:
    """Turns the rules on. Calls nest: each needs its own `uninstall`."""
    global _depth, _undo
    with _lock:
        if _depth == 0:
            _undo = _install()
        _depth += 1


def uninstall() -> None:
    """Undoes one `install`. The last restores torch's own kernels; any more do nothing."""
    global _depth
    with _lock:
        _depth = max(_depth - 1, 0)
        if _depth == 0:
            _undo.close()


@contextmanager
def enabled() -> Iterator[None]:
    """The rules are on inside the block. It also works as a decorator."""
    install()
    try:
        yield
    finally:
        uninstall()


def covers(overload: str) -> bool:
    """Whether the rules take over an overload, named as in `aten::index_fill.int_Tensor`."""
    return any(rule.is_needed() and overload in (rule.name, *rule.avoids) for rule in RULES)


def _install() -> ExitStack:
    internals.finish_torchs_registrations()
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        undo.callback(internals.destroy, library)
        for rule in RULES:
            if rule.is_needed():
                kernel = kernels.kernel_for(rule)
                library.impl(rule.op, kernel, rule.key, with_keyset=True, allow_override=True)
        undo.enter_context(vmap_itself.repaired())
        return undo.pop_all()
