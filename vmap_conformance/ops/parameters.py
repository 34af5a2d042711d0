"""What an op's signature or schemas say about its arguments."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from vmap_conformance._torch.schemas import schema_arguments

DIM_NAME = re.compile(r"(\w+_)?(dim(ension)?s?\d?|axis\d?|axes)|source|destination")


class Parameter(NamedTuple):
    name: str
    position: int | None  # None if it is keyword-only
    default: Any  # None if there is none


def parameters_of(fn: Callable[..., Any], aten_names: Iterable[str] = ()) -> list[Parameter] | None:
    """The parameters of all of the op's overloads. None if it has no signature or schema."""
    signatures = [
        [
            Parameter(name, None if by_keyword else i, default)
            for i, (name, by_keyword, default) in enumerate(schema)
        ]
        for op in (fn, *aten_names)
        for schema in schema_arguments(op)
    ]
    with suppress(TypeError, ValueError):
        found = inspect.signature(fn).parameters.values()
        if not any(p.kind is p.VAR_POSITIONAL for p in found):
            signatures.insert(0, [_from_python(*each) for each in enumerate(found)])
    return (
        [parameter for signature in signatures for parameter in signature] if signatures else None
    )


def _from_python(position: int, parameter: inspect.Parameter) -> Parameter:
    default = None if parameter.default is parameter.empty else parameter.default
    by_keyword = parameter.kind is parameter.KEYWORD_ONLY
    return Parameter(parameter.name, None if by_keyword else position, default)


def dim_positions(parameters: Sequence[Parameter] | None) -> frozenset[int] | None:
    """The positions of the arguments that name dims; None if no signature tells."""
    if parameters is None:
        return None
    dims = (p.position for p in parameters if DIM_NAME.fullmatch(p.name))
    return frozenset(position for position in dims if position is not None)
