"""What torch has on record about an op made with `torch.library.custom_op`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vmap_conformance.internals.private import private


class Definition(NamedTuple):
    module: str
    vmap: Callable[..., Any] | None
    backward: Callable[..., Any] | None


def operator_name(function: object) -> str | None:
    """Such as `aten.add.Tensor`, if this is something under `torch.ops`."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return str(function) if is_operator else None


def definition_of(name: str) -> Definition | None:
    namespace, op, *_ = name.split(".")
    record = private("torch._library.custom_ops", "OPDEFS").get(f"{namespace}::{op}")
    return record and Definition(record._init_fn.__module__, record._vmap_fn, record._backward_fn)
