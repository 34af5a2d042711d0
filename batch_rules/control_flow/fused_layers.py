"""Keeps torch's attention modules on the path that they take in a loop.

In eval mode they use fused kernels, unless a mode is watching, as one does in every run. The two
paths give different results for padding, for an additive mask and under autocast.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import activation, transformer

from batch_rules.conditions import is_differentiated
from batch_rules.control_flow import internals
from batch_rules.control_flow.draws import SameDraws
from batch_rules.control_flow.run import Run


@contextmanager
def unaware_of_runs() -> Iterator[None]:
    """Only these modules get another `has_torch_function`, since others need it to reach a mode."""
    overrides = _like(torch.overrides, has_torch_function=_has_torch_function)
    their_torch = _like(torch, overrides=overrides)
    with ExitStack() as undo:
        for names in vars(activation), vars(transformer):
            undo.callback(names.update, torch=names["torch"])
            names["torch"] = their_torch
        yield


def _like(module: ModuleType, **replaced: Any) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(replaced, __getattr__=partial(getattr, module))
    return copy


def _has_torch_function(operands: Sequence[Any]) -> bool:
    """Under a derivative a run stays in sight, for a batched tensor hides that it needs one."""
    if torch.compiler.is_dynamo_compiling() or is_differentiated(*operands):
        return torch.overrides.has_torch_function(operands)
    with ExitStack() as stack:
        while isinstance(internals.current_mode(), Run | SameDraws):
            stack.enter_context(internals.without_current_mode())
        return torch.overrides.has_torch_function(operands)
