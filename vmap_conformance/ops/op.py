"""The op under test, whether it came from an OpInfo or from a user's callable."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vmap_conformance.ops.parameters import Parameter
from vmap_conformance.ops.pinned import Pin
from vmap_conformance.ops.quirks import Trait

Function = Callable[..., Any]


class Example(NamedTuple):
    """The arguments of one unbatched call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    well_defined: Function | None = None  # keeps the part of the output that has a derivative


@dataclass(frozen=True)
class Op:
    name: str
    fn: Function
    # Draws examples with the global RNGs. Given True, those meant for derivatives, in which
    # `requires_grad` marks what to differentiate.
    draw: Callable[[bool], Iterable[Example]]
    dtype: torch.dtype = torch.float64
    device: str = "cpu"
    traits: Trait = Trait.NONE
    draw_invalid: Callable[[], Iterable[Example]] = tuple
    variants: Mapping[str, Function] = field(default_factory=dict)  # aliases and methods
    inplace: Function | None = None
    # Called as (fn, *args, **kwargs), to keep `fn` on the domain where it has a derivative.
    gradcheck_wrapper: Function | None = None
    dim_arguments: frozenset[int] | None = None  # positions that name a dim; None if unknown
    parameters: Sequence[Parameter] = ()  # those whose other values may be tried
    backward_noise: float = 0.0  # how far two runs of backward may differ
    rtol: float | None = None
    atol: float | None = None
    unbatched: frozenset[int | str] = frozenset()  # arguments that are never batched
    state_argument: int | None = None  # the one that holds a module's parameters and buffers
    generators: tuple[torch.Generator, ...] = ()  # that it draws from, beside torch's default one
    pins: Sequence[Pin] = ()  # samples to run under every layout
    max_elements: int | None = 100_000  # larger samples are left out


class NotApplicable(Exception):
    """Nothing can be compared. The message is the reason code of the `untested` result."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
