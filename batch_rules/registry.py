"""Declaring a rule for an aten overload.

A rule is a plain function with the overload's parameters. It is always called with all of them,
by position. The four decorators differ in what it sees; docs/architecture.md has the table.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from batch_rules import internals
from batch_rules.internals import OpOverload

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(Enum):
    BATCHES = auto()  # sees whole batches, with the lanes in dim 0
    DECOMPOSES = auto()  # sees one lane, and calls ops that have rules
    WRAPS = auto()  # the same, and is first given the kernel that it replaces
    PRECEDES = auto()  # as WRAPS, but runs before autograd and under every transform


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    op: OpOverload
    function: Callable[..., Any]
    kind: Kind
    repairs: bool  # it replaces a rule of torch's, rather than filling a gap
    fixed_in: tuple[int, int] | None = None  # the release from which torch's own is right
    broadcasts: bool = False  # an unbatched tensor comes with one lane, not expanded
    avoids: Sequence[str] = ()  # overloads without a rule that are no longer reached
    # Given one lane's arguments, whether the rule is sure of this call. If not, torch gets it.
    when: Callable[..., bool] | None = None
    # Whether one call for each lane is cheaper than the rule. The eager op is then called so.
    loops_when: Callable[..., bool] | None = None
    # Whether the call is so plainly valid, and its dtypes so plain, that the probe is not needed.
    skips_probe: Callable[..., bool] | None = None
    torch_has_rule: bool = False

    @cached_property
    def written(self) -> list[int]:
        """The positions of the arguments that the op writes to. Batch norm does not declare its."""
        return [
            position
            for position, argument in enumerate(internals.arguments_of(self.op))
            if argument.name.startswith("running_")
            or (argument.alias_info and argument.alias_info.is_write)
        ]

    @cached_property
    def key(self) -> str:
        return internals.FRONT if self.kind is Kind.PRECEDES else internals.BATCHED

    def is_needed(self, release: tuple[int, ...] = internals.RELEASE) -> bool:
        if self.fixed_in is not None and release >= self.fixed_in:
            return False
        return self.repairs or not self.torch_has_rule


class Registry:
    def __init__(self) -> None:
        self._rules: dict[tuple[str, bool], Rule] = {}  # one before autograd, and one after

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())

    def register(
        self, kind: Kind, *names: str, repairs: bool = False, **options: Any
    ) -> Callable[[Function], Function]:
        def decorate(function: Function) -> Function:
            for name in names:
                op = overload(name)
                place = name, kind is Kind.PRECEDES
                if place in self._rules:
                    raise ValueError(f"{name} already has a rule")
                _check_signature(
                    name, op, function, takes_stock=kind in (Kind.WRAPS, Kind.PRECEDES)
                )
                known = internals.has_own_rule(op)
                rule = Rule(name, op, function, kind, repairs, torch_has_rule=known, **options)
                self._rules[place] = rule
            return function

        return decorate


def overload(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, variant = rest.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), variant or "default", None)
    if namespace != "aten" or not isinstance(op, OpOverload) or op.name() != name:
        raise ValueError(
            f"{name} is no aten overload; write it as aten::name or aten::name.overload"
        )
    return op


def _check_signature(name: str, op: OpOverload, function: Callable, takes_stock: bool) -> None:
    """Names must be the schema's, but for its first, which is so often `self`."""
    wanted = [argument.name for argument in internals.arguments_of(op)]
    parameters = list(inspect.signature(function).parameters.values())[takes_stock:]
    takes_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    given = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    fits = len(given) <= len(wanted) if takes_rest else len(given) == len(wanted)
    if not fits or given[1:] != wanted[1 : len(given)]:
        raise ValueError(
            f"the rule for {name} takes ({', '.join(given)}), "
            f"but the operator takes ({', '.join(wanted)})"
        )


RULES = Registry()
batches = partial(RULES.register, Kind.BATCHES)
decomposes = partial(RULES.register, Kind.DECOMPOSES)
wraps = partial(RULES.register, Kind.WRAPS, repairs=True)
precedes = partial(RULES.register, Kind.PRECEDES, repairs=True)
