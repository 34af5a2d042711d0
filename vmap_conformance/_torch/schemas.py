"""What torch knows about an operator's arguments."""

from collections.abc import Iterator
from typing import Any

import torch


def schema_arguments(op: Any) -> Iterator[list[tuple[str, bool, Any]]]:
    """For each overload of a custom op, or of the aten operator of that name, its arguments.

    Each is its name, whether it is keyword-only, and its default.
    """
    if isinstance(op, str):
        op = getattr(torch.ops.aten, op, None)
    op = getattr(op, "_opoverload", op)
    schemas = [op._schema] if isinstance(op, torch._ops.OpOverload) else []
    if isinstance(op, torch._ops.OpOverloadPacket):
        schemas = list(op._schemas.values())
    for schema in schemas:
        yield [(a.name, a.kwarg_only, a.default_value) for a in schema.arguments]
