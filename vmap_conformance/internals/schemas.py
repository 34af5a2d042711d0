"""What torch knows about an operator's arguments."""

from collections.abc import Iterator
from typing import Any

import torch


def argument_names(op: Any) -> Iterator[list[str]]:
    """The argument names of each overload of a custom op, or of the aten operator of that name."""
    if isinstance(op, str):
        op = getattr(torch.ops.aten, op, None)
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        yield from ([a.name for a in schema.arguments] for schema in op._schemas.values())
    elif isinstance(op, torch._ops.OpOverload):
        yield [argument.name for argument in op._schema.arguments]
