"""Dynamo, which `torch.compile` and higher-order ops such as `torch.cond` run on."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from vmap_conformance._torch.call_watch import profiling_calls
from vmap_conformance._torch.private import private


def _is_loaded() -> bool:
    """Importing dynamo takes seconds. Until someone has, nothing can be compiled."""
    return "torch._dynamo" in sys.modules


def load_dynamo() -> None:
    private("torch._dynamo", "reset")


def running_eagerly() -> AbstractContextManager[Any]:
    """Turns compilation off. Dynamo would otherwise trace into a mode that watches a call."""
    return torch.compiler.set_stance("force_eager") if _is_loaded() else nullcontext()


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Forgets what was compiled, before and after.

    Once a transform has met a compiled function, torch runs that function eagerly for good. And
    after eight shapes it refuses to compile a function again.
    """
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()


def compiles(call: Any) -> bool:
    """Makes the call, and tells whether it went through dynamo."""
    names: set[str] = set()
    with profiling_calls(lambda code: names.add(getattr(code, "co_name", ""))), running_eagerly():
        call()
    return "compile_wrapper" in names


def is_graph_break(error: BaseException) -> bool:
    """Whether dynamo says that it cannot capture the code, rather than failing by accident."""
    if not _is_loaded():
        return False
    names = ("Unsupported", "UncapturedHigherOrderOpError", "UserError")
    return isinstance(error, tuple(private("torch._dynamo.exc", name) for name in names))


def is_from_dynamo(error: BaseException) -> bool:
    return type(error).__module__ == "torch._dynamo.exc"
