"""The public names under which the installed torch offers each op."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch

from vmap_conformance.knowledge.name_keys import key_of, packet_of
from vmap_conformance.ops.catalog import Catalog
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.results.target import DEFAULT_DTYPE

_NAMESPACES = ("linalg", "fft", "special", "masked", "sparse", "signal.windows")
# Python's operators, each with its special method and the function that it calls.
_OPERATORS = """
    + add add       - sub sub       * mul mul       / truediv div       // floordiv floor_divide
    % mod remainder     ** pow pow      @ matmul matmul     - neg neg       + pos positive
    & and bitwise_and       | or bitwise_or     ^ xor bitwise_xor       ~ invert bitwise_not
    << lshift bitwise_left_shift        >> rshift bitwise_right_shift
    == eq eq    != ne ne    < lt lt     <= le le    > gt gt     >= ge ge
    [] getitem __getitem__      []= setitem index_put      []= setitem _index_put_impl_
"""


def public_functions() -> dict[str, Any]:
    """By spelling, such as `torch.linalg.det`, `F.relu` and `Tensor.add_`."""
    owners = {"torch": torch, "F": torch.nn.functional}
    owners |= {f"torch.{name}": import_module(f"torch.{name}") for name in _NAMESPACES}
    found = {
        f"{prefix}.{name}": value
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if inspect.isroutine(value) and (value.__module__ or "torch").startswith("torch")
    }
    found |= {f"Tensor.{name}": getattr(torch.Tensor, name) for name in dir(torch.Tensor)}
    return found


def spellings_by_op(catalog: Catalog, own: Mapping[str, Iterable[str]]) -> dict[str, set[str]]:
    """`own` has the overloads that each op calls itself."""
    functions = public_functions()
    by_key, by_identity = defaultdict(set), defaultdict(set)
    for spelling, function in functions.items():
        by_key[key_of(spelling)].add(spelling)
        by_identity[id(function)].add(spelling)

    def with_in_place_forms(spellings: set[str]) -> set[str]:
        return spellings | {f"{each}_" for each in spellings if f"{each}_" in functions}

    found = {}
    for op in catalog:
        named = _named_like(op, by_key)
        same = (by_identity[id(function)] for function in _functions_of(catalog, op))
        found[op] = with_in_place_forms(named.union(*same))

    # A function that no OpInfo names, such as `torch.conv2d`, goes to each op that calls its
    # aten op and either calls nothing else or is named after it.
    unclaimed = defaultdict(set)
    for spelling in functions.keys() - set().union(*found.values()):
        unclaimed[packet_of(spelling)].add(spelling)
    for op, spellings in found.items():
        packets = set(map(packet_of, own.get(op, ())))
        for packet in packets:
            if len(packets) == 1 or packet in op.split("."):
                spellings |= with_in_place_forms(unclaimed[packet])
        if op.startswith("linalg."):  # an older name, as `torch.slogdet` but not `torch.cond`
            older = unclaimed[op.split(".")[1]]
            spellings |= {name for name in older if not inspect.isfunction(functions[name])}
        spellings |= _operators_for(spellings, functions)
    # A variant, as `linalg.det.extended`, has the aliases of its op.
    return {op: its | found.get(op.rpartition(".")[0], set()) for op, its in found.items()}


def _named_like(op: str, by_key: Mapping[str, set[str]]) -> set[str]:
    """For `max.binary`, `torch.max` and `Tensor.max`."""
    parts = op.removeprefix("torch.").split(".")
    for name in reversed(list(accumulate(parts, lambda start, part: f"{start}.{part}"))):
        keys = (name, f"{name}_", f"Tensor.{name}", f"Tensor.{name}_")
        if found := set().union(*(by_key.get(key, ()) for key in keys)):
            return found
    return set()


def _functions_of(catalog: Catalog, name: str) -> list[Any]:
    with suppress(NotApplicable):
        op = catalog[name]("cpu", DEFAULT_DTYPE)
        return [function for function in (op.fn, op.inplace, *op.variants.values()) if function]
    return []


def _operators_for(spellings: set[str], functions: Mapping[str, Any]) -> set[str]:
    found, words = set(), iter(_OPERATORS.split())
    for symbol, special, method in zip(words, words, words):
        forward, reflected, in_place = (f"Tensor.__{start}{special}__" for start in ("", "r", "i"))
        if spellings & {forward, f"Tensor.{method}", f"torch.{method}"}:
            found |= {symbol, forward}
            found |= {f"{symbol}=", in_place} if in_place in functions else set()
        if reflected in spellings:
            found.add(symbol)
    return found
