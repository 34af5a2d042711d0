"""From a name in the user's own words to the ops that it stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge.names import NameIndex, OpNames
from vmap_conformance.knowledge.spelling import (
    is_glob,
    key_of,
    key_of_glob,
    last_part,
    name_in_code,
    packet_of,
)

# After any other word, as in `x.view`, a name is taken for a method.
_NOT_VARIABLES = (
    *("torch", "tensor", "f", "nn", "functional", "linalg", "fft", "special", "masked", "sparse"),
    *("signal", "np", "numpy", "scipy", "jax", "jnp", "math"),
)


class Meaning(NamedTuple):
    name: str  # as the index spells it
    ops: tuple[str, ...]  # none for what torch has but the sweep does not reach
    overloads: tuple[str, ...] = ()  # if the name is that of aten overloads
    is_indirect: bool = False  # no op calls those overloads itself, but these reach them


class Resolver:
    def __init__(self, index: NameIndex, ops: Iterable[str]) -> None:
        """`ops` are those to choose from. The index may lack some, as of a later release."""
        self._index = index
        self._ops = {op: index.ops.get(op, OpNames()) for op in ops}

    @cached_property
    def _ops_by_name(self) -> dict[str, list[str]]:
        """Spellings come before the ops' own names, to be the ones that are shown."""
        found: dict[str, list[str]] = defaultdict(list)
        for op, names in self._ops.items():
            for name in (*names.spellings, *names.modules):
                found[name].append(op)
        for op in self._ops:
            found[op].append(op)
        return {name: [] for name in self._index.unswept} | found

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name: key_of_glob(name) for name in self._ops_by_name}

    @cached_property
    def _overloads(self) -> list[str]:
        reached = (name for names in self._ops.values() for name in names.overloads)
        return sorted({*self._index.support, *reached})

    def meaning(self, name: str) -> Meaning | None:
        key = key_of(name)
        if "::" in key:
            return self._of_overload(key) or self._of_key(key)
        start, dot, _ = name_in_code(name).partition(".")
        is_a_variable = dot and start.isidentifier() and start.lower() not in _NOT_VARIABLES
        return (
            self._of_key(key, is_bare=not dot)
            or self._of_overload(f"aten::{key}")
            or self._of_autograd_node(key)
            or (self._of_key(f"Tensor.{last_part(key)}") if is_a_variable else None)
        )

    def _of_key(self, key: str, is_bare: bool = False) -> Meaning | None:
        """Letter case counts only where it tells names apart, as `t` and `T`.

        A bare word may be in any namespace, but `torch.cond` is not `torch.linalg.cond`.
        """
        for fold in (str, str.lower):
            for part in (str, last_part) if is_bare else (str,):
                wanted = fold(key)
                names = [n for n, its_key in self._keys.items() if fold(part(its_key)) == wanted]
                if names:
                    return self._of_names(names)
        return None

    def _of_names(self, names: list[str]) -> Meaning:
        names.sort(key=lambda name: (not self._ops_by_name[name], name.startswith("Tensor.")))
        if ops := tuple(dict.fromkeys(op for name in names for op in self._ops_by_name[name])):
            return Meaning(names[0], ops)
        as_overload = self._of_overload(f"aten::{packet_of(names[0])}")
        return (as_overload or Meaning("", ()))._replace(name=names[0])

    def _of_overload(self, key: str) -> Meaning | None:
        overloads = self.overloads_named(key) if not is_glob(key) else []
        if not overloads:
            return None
        name = overloads[0] if len(overloads) == 1 else overloads[0].partition(".")[0]
        wanted = set(overloads)
        reaching = list(self.reaching(wanted))
        # Many ops end in a `sum` or a `clone`, and only some are about it.
        stem = _stem(name)
        named = [op for op in reaching if stem in map(_stem, self._ops[op].spellings)]
        own = named or [op for op in reaching if wanted.intersection(self._ops[op].overloads)]
        return Meaning(name, tuple(own or reaching), tuple(overloads), is_indirect=not own)

    def _of_autograd_node(self, key: str) -> Meaning | None:
        """Such as `NativeLayerNormBackward0`."""
        if node := re.fullmatch(r"([a-z0-9]+)backward\d+", key.lower()):
            for packet in sorted(set(map(packet_of, self._overloads)), key=len):
                if packet.replace("_", "") == node[1]:
                    return self._of_overload(f"aten::{packet}")
        return None

    def overloads_named(self, pattern: str) -> list[str]:
        """The overload of this name, or else all those of this op, or those that a glob matches."""
        key = key_of_glob(pattern).lower()
        key = key if "::" in key else f"aten::{key}"
        exact = [name for name in self._overloads if name.lower() == key]
        return exact or [
            name
            for name in self._overloads
            if fnmatchcase(name.lower(), key) or fnmatchcase(name.lower(), f"{key}.*")
        ]

    def ops_matching(self, glob: str) -> set[str]:
        """Those with a spelling, a module or an overload of their own that it matches."""
        pattern = key_of_glob(glob).lower()
        if "::" in pattern:
            wanted = set(self.overloads_named(pattern))
            return {op for op, names in self._ops.items() if wanted.intersection(names.overloads)}
        names = (name for name, key in self._keys.items() if fnmatchcase(key.lower(), pattern))
        return {op for name in names for op in self._ops_by_name[name]}

    def reaching(self, overloads: set[str]) -> Iterator[str]:
        for op, names in self._ops.items():
            if overloads.intersection(names.forward) or overloads.intersection(names.backward):
                yield op

    def near(self, name: str) -> list[str]:
        key = key_of(name).lower()
        word = _own_word(key)
        by_word: dict[str, list[str]] = defaultdict(list)
        for known, its_key in self._keys.items():
            is_alike = "::" in known or "::" not in key
            if is_alike and not self._ops.get(known, OpNames()).is_test_op:
                by_word[_own_word(its_key).lower()].append(known)
        for overload in self._overloads:
            is_new = overload.startswith("aten::") and packet_of(overload) not in by_word
            if "::" in key or is_new:
                by_word[packet_of(overload)].append(overload)
        words = get_close_matches(word, by_word, n=4, cutoff=0.7)
        words += sorted((w for w in by_word if len(word) > 2 and word in w), key=len)[:3]

        def shared_letters(known: str) -> int:
            return len(set(known.lower()) & set(name.lower())) - len(set(known.lower()))

        return list(dict.fromkeys(max(by_word[w], key=shared_letters) for w in words))[:5]

    def unknown(self, kind: str, name: str) -> UsageError:
        near = self.near(name[:80])
        guess = f"; did you mean {', '.join(near)}?" if near else ""
        return UsageError(f"unknown {kind} {name[:80]!r}{guess}")


def _own_word(key: str) -> str:
    return packet_of(key) if "::" in key else last_part(key)


def _stem(name: str) -> str:
    return packet_of(name).rstrip("_")
