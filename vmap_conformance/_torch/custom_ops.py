"""What torch has on record about ops that are defined outside torch."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vmap_conformance._torch.private import private


class Definition(NamedTuple):
    module: str
    vmap: Callable[..., Any] | None
    backward: Callable[..., Any] | None


def operator_name(function: object) -> str | None:
    """Such as `aten.add.Tensor`, if this is something under `torch.ops`."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return str(function) if is_operator else None


def higher_order_name(function: object) -> str | None:
    """Such as `cond`, for an operator that takes functions."""
    return function.name() if isinstance(function, torch._ops.HigherOrderOperator) else None


def definition_of(name: str) -> Definition | None:
    namespace, op, *_ = name.split(".")
    record = private("torch._library.custom_ops", "OPDEFS").get(f"{namespace}::{op}")
    return record and Definition(record._init_fn.__module__, record._vmap_fn, record._backward_fn)


def where_batching_rule_is_registered(name: str) -> str | None:
    """`file:line` of the `Library` that holds the op's rule; None if the op has no rule."""
    namespace, op, *overload = name.split(".")
    packet = getattr(getattr(torch.ops, namespace), op)
    for each in overload or packet.overloads():
        qualified = f"{namespace}::{op}.{each}".removesuffix(".default")
        table = private("torch._C", "_dispatch_dump")(qualified)
        if found := re.search(r"^FuncTorchBatched: registered at (\S+)", table, re.MULTILINE):
            return found[1]
    return None
