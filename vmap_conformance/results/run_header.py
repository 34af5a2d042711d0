"""The first line of a run log: what was asked for, and so what a finished log holds."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from vmap_conformance.errors import UsageError
from vmap_conformance.results.result import Key
from vmap_conformance.results.target import Target
from vmap_conformance.text import listed

FORMAT = 2
DEFAULT_BACKEND = "aot_eager"
# Results of runs that differ in one of these say nothing of each other.
CONDITIONS = (
    *("target", "torch_version", "own_ops", "db", "imports"),
    *("seed", "api", "thorough", "compile_backend"),
)
SELECTION = ("ops", "reaching", "checks")


@dataclass(frozen=True)
class Header:
    target: Target
    seed: int = 0
    api: str = "torch.func"
    thorough: bool = False
    own_ops: bool = False
    total_ops: int = 0  # in the whole list, selected or not
    shard: str | None = None
    compile_backend: str = DEFAULT_BACKEND
    # Format 1 lacks the rest.
    torch_version: str | None = None
    imports: list[str] | None = None
    db: str | None = None  # empty if the flag was not given, as are the next two
    ops: str | None = None
    reaching: str | None = None
    checks: list[str] | None = None
    selected_ops: list[str] | None = None  # what the flags and the shard came to
    planned: int | None = None  # the number of results that the run has once it is finished

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Header":
        if fields["format"] not in (1, FORMAT):
            raise ValueError(
                f"format {fields['format']} is unknown to this vmap-conformance, which reads "
                f"formats 1 and {FORMAT}; a newer format needs a newer version"
            )
        target = Target(**fields["target"])
        if Target.parse(str(target)) != target:
            raise ValueError(f"{str(target)!r} is no target")
        if fields.get("shard") is not None:
            parse_shard(fields["shard"])
        for name in ("total_ops", "planned") if fields["format"] > 1 else ():
            if type(fields[name]) is not int or fields[name] < 0:
                raise ValueError(f"{name!r} cannot be {fields[name]!r}")
        known = {k: v for k, v in fields.items() if k in cls.__annotations__}
        return cls(**{**known, "target": target})

    def differences(self, other: "Header", names: Iterable[str]) -> str:
        """Such as `seed (0 against 1)`. What either side does not state is passed over."""
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        return "; ".join(
            f"{name.replace('_', ' ')} ({_contrasted(ours, theirs)})"
            for name, ours, theirs in pairs
            if ours != theirs and ((None not in (ours, theirs)) or name == "shard")
        )

    def selects(self, key: Key) -> bool:
        """True also where it does not say."""
        pairs = (key.op, self.selected_ops), (key.check, self.checks)
        return all(chosen is None or name in chosen for name, chosen in pairs)

    def planning(self, ops: Iterable[str], results: int, total_ops: int) -> "Header":
        return replace(self, selected_ops=sorted(ops), planned=results, total_ops=total_ops)


def _contrasted(ours: Any, theirs: Any) -> str:
    def shown(value: Any) -> str:
        text = listed(list(map(str, value)), at_most=5) if isinstance(value, list) else str(value)
        return text if text and value is not None else "none given"

    if isinstance(ours, list) and isinstance(theirs, list) and len(ours + theirs) > 10:
        only = [x for x in ours if x not in theirs], [x for x in theirs if x not in ours]
        return " against ".join(f"with {shown(each)}" if each else "without" for each in only)
    return f"{shown(ours)} against {shown(theirs)}"


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = str(text).partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 1000):
        raise UsageError(f"a shard is I/N with 1 <= I <= N <= 1000, such as 2/4; got {text!r}")
    return int(index), int(count)
