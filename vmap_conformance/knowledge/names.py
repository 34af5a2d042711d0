"""The index of names: what each op is called, which modules call it, and what it reaches."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

SHIPPED_INDEX = Path(__file__).with_name("names.json")
FORMAT = 1
# What vmap can have for an overload.
SUPPORT = {
    "rule": "vmap has a batching rule for it",
    "decomposition": "vmap decomposes it into other ops",
    "fallback": "vmap has only the fallback for it, a slow loop over the lanes",
    "nothing": "vmap has nothing for it, and raises if it gets a batched tensor",
}
_ATEN = "aten::"
_OVERLOAD_FIELDS = ("overloads", "forward", "backward")


@dataclass(frozen=True)
class OpNames:
    spellings: tuple[str, ...] = ()  # such as torch.add, F.relu, Tensor.add_ and +
    modules: tuple[str, ...] = ()  # such as nn.LSTM
    overloads: tuple[str, ...] = ()  # called directly by the op, such as aten::lstm.input
    forward: tuple[str, ...] = ()  # the same, and every overload that runs inside them
    backward: tuple[str, ...] = ()  # the overloads that only its derivatives run
    is_test_op: bool = False  # it exists only in torch's tests


@dataclass(frozen=True)
class NameIndex:
    torch: str  # the release that it was made from
    ops: Mapping[str, OpNames]
    support: Mapping[str, str]  # for every aten overload, a key of SUPPORT
    unswept: tuple[str, ...] = ()  # public functions and modules that no op of the sweep tests

    def to_json(self) -> str:
        """A line per op, so that a change reads well in a diff."""

        def packed(names: OpNames) -> dict[str, object]:
            fields = {field: value for field, value in vars(names).items() if value}
            return {k: v if v is True else _joined(v) for k, v in fields.items()}

        def lines(members: Mapping[str, object]) -> str:
            return ",\n".join(f"{json.dumps(k)}: {json.dumps(members[k])}" for k in sorted(members))

        support = {
            kind: _joined(sorted(name for name, its in self.support.items() if its == kind))
            for kind in SUPPORT
        }
        ops = {op: packed(names) for op, names in self.ops.items()}
        return (
            f'{{"format": {FORMAT}, "torch": {json.dumps(self.torch)},\n'
            f'"unswept": {json.dumps(_joined(self.unswept))},\n'
            f'"support": {{\n{lines(support)}\n}},\n"ops": {{\n{lines(ops)}\n}}}}\n'
        )

    @classmethod
    def from_json(cls, text: str) -> "NameIndex":
        def unpacked(fields: dict[str, str]) -> OpNames:
            lists = {k: tuple(fields.get(k, "").split()) for k in ("spellings", "modules")}
            lists |= {k: _overloads(fields.get(k, "")) for k in _OVERLOAD_FIELDS}
            return OpNames(**lists, is_test_op="is_test_op" in fields)

        data = json.loads(text)
        support = {n: kind for kind, names in data["support"].items() for n in _overloads(names)}
        ops = {op: unpacked(fields) for op, fields in data["ops"].items()}
        return cls(data["torch"], ops, support, tuple(data["unswept"].split()))


def _joined(names: Iterable[str]) -> str:
    return " ".join(name.removeprefix(_ATEN) for name in names)


def _overloads(text: str) -> tuple[str, ...]:
    return tuple(name if "::" in name else _ATEN + name for name in text.split())


@cache
def shipped_index() -> NameIndex:
    return NameIndex.from_json(SHIPPED_INDEX.read_text(encoding="utf-8"))


def index_for(own_ops: bool) -> NameIndex:
    """Empty for a library's own ops, which may share a name with torch's but nothing else."""
    return NameIndex(shipped_index().torch, {}, {}) if own_ops else shipped_index()
