"""What the shipped expect files say of a torch function."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import cache
from types import ModuleType

import torch

from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.knowledge.known_issues import known_issues
from vmap_conformance.knowledge.name_keys import key_of_name
from vmap_conformance.knowledge.names import shipped_index
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Key, Status, Verdict, Verdicts
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target

# Where the expect files may have an alias of `torch.NAME` or `Tensor.NAME`.
_NAMESPACES = ("", "linalg.", "nn.functional.", "special.")


def recorded(function: str, target: Target | None = None) -> Verdicts:
    """The recorded verdicts of every variant of a function, such as `torch.Tensor.add_`."""
    by_op = _by_op(target or installed_target())
    return by_op.get(recorded_name(function), {})


def recorded_name(function: str) -> str:
    name = function.removeprefix("torch.").removeprefix("Tensor.")
    if not function.startswith("torch."):
        return ""
    names = (prefix + each for each in (name, name.strip("_")) for prefix in _NAMESPACES)
    found = next((each for each in names if each in _by_op(installed_target())), "")
    return found or _ops_by_spelling().get(key_of_name(function), "")


@cache
def _ops_by_spelling() -> dict[str, str]:
    """For aliases, as `acos` for `torch.arccos`."""
    ops = shipped_index().ops
    return {key_of_name(name): _without_variant(op) for op in ops for name in ops[op].spellings}


def recorded_causes(
    function: str, status: Status, checks: Container[str], with_rules: bool = False
) -> list[Finding]:
    """The findings behind the function's results of this status under these checks."""
    found = (
        finding
        for key, verdict in recorded(function, installed_target(with_rules)).items()
        if key.check in checks and verdict.status is status
        for finding in known_issues().behind(*key, verdict)
        if finding.id != "unbatched-output"  # a fault of vmap itself, not of this op
    )
    return list(dict.fromkeys(found))


@cache
def installed_target(rules: bool = False) -> Target:
    """The recorded target that is nearest to the installed torch."""
    wanted = Options(rules=rules).target()
    return Store(SHIPPED).nearest(wanted) or wanted


def release_that_fixed(function: str, checks: Iterable[str], verdict: Verdict) -> str | None:
    """The first release after this one whose expect file no longer has this verdict."""
    codes = set(verdict.reason.split())
    alike = [
        key
        for key, then in recorded(function).items()
        if key.check in checks and then.status is verdict.status
        if verdict.status is Status.WRONG or codes & set(then.reason.split())
    ]
    for later in _later_targets():
        there = recorded(function, later)
        found = [there[key] for key in alike if key in there]
        if found and all(_is_fixed(each, verdict) for each in found):
            return later.torch
    return None


def load_record() -> None:
    """Fills this module's caches, so that each forked child need not."""
    for target in (installed_target(), *_later_targets()):
        _by_op(target)
    known_issues()
    _ops_by_spelling()


@cache
def _later_targets() -> list[Target]:
    now = installed_target()
    alike = (each for each in Store(SHIPPED).targets() if replace(each, torch=now.torch) == now)
    return [each for each in alike if each.release > now.release]


def _is_fixed(later: Verdict, verdict: Verdict) -> bool:
    if later.status is Status.FALLBACK:
        return set(later.reason.split()).isdisjoint(verdict.reason.split())
    return later.status is Status.PASS


@cache
def _by_op(target: Target) -> dict[str, dict[Key, Verdict]]:
    by_op: dict[str, dict[Key, Verdict]] = defaultdict(dict)
    for op, row in Store(SHIPPED).grids([target])[target].items():
        by_op[_without_variant(op)] |= {Key(op, check): each for check, each in row.items()}
    return dict(by_op)


def _without_variant(op: str) -> str:
    """`max` for `max.binary`, and `linalg.pinv` for `linalg.pinv.singular`."""
    parts, owner = op.split("."), torch
    for count, part in enumerate(parts, start=1):
        owner = getattr(owner, part, None)  # type: ignore[assignment]
        if not isinstance(owner, ModuleType):
            return ".".join(parts[:count])
    return op
