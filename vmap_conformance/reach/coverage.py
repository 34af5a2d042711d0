"""What the sweep reaches of the installed torch, found by watching it run."""

import inspect
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from textwrap import fill
from typing import Any, NamedTuple

from vmap_conformance._torch import dispatch
from vmap_conformance._torch.call_watch import profiling_calls
from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.opinfo_db import without_reseeding
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.reach.overloads import run_each_kind_of_case, start_watching
from vmap_conformance.results.result import Result
from vmap_conformance.runner.sandbox import Sandbox
from vmap_conformance.runner.session import Session
from vmap_conformance.samples.pool import Pool

NAMESPACES = (
    *("torch", "torch.nn.functional", "torch.linalg"),
    *("torch.fft", "torch.special", "torch._C._nn"),
)
# The other checks call the same ops, only with other batch dims.
_CHECKS = ("vmap", "vmap_inplace", "vmap_random", "vmap_grad", "vmap_jvp")
_SUPPORT = ("rule", "decomposition", "fallback", "nothing")


class Reach(NamedTuple):
    functions: set[str]
    overloads: set[str]


@dataclass(frozen=True)
class Coverage:
    functions: dict[str, dict[str, bool]]  # by namespace and name, whether a sample calls it
    overloads: dict[str, tuple[str, bool]]  # its support, and whether it got a batched tensor
    unreached_rules: dict[str, str]  # why, for each overload that has a rule and was not reached
    lost: list[str]  # ops and checks whose process died, so that their reach is unknown

    def to_json(self) -> str:
        overloads = {k: {"support": s, "reached": r} for k, (s, r) in self.overloads.items()}
        return json.dumps({**vars(self), "overloads": overloads})

    def __str__(self) -> str:
        counts = Counter(self.overloads.values())
        lines = ["Public functions that some sample reaches"]
        lines += [f"  {k}: {sum(v.values())}/{len(v)}" for k, v in self.functions.items()]
        lines.append("aten overloads reached with a batched tensor, by what vmap has for them")
        for kind in _SUPPORT:
            reached = counts[kind, True]
            lines.append(f"  {kind}: {reached}/{reached + counts[kind, False]}")
        lines += [f"Not counted, since the process died: {', '.join(self.lost)}"] * bool(self.lost)
        lines += ["", "Rules that are not reached"]
        lines += [f"  {name:<64} {why}" for name, why in self.unreached_rules.items()]
        for namespace, found in self.functions.items():
            missed = " ".join(name for name, is_reached in found.items() if not is_reached)
            text = fill(missed, 100, initial_indent="  ", subsequent_indent="  ")
            lines += ["", f"No sample reaches these in {namespace}", text]
        lines += ["", "Each aten overload"]
        for name, (support, is_reached) in self.overloads.items():
            lines.append(f"  {name:<64} {support:<14} {'reached' if is_reached else 'not reached'}")
        return "\n".join(lines)


def measure(session: Session, ops: Sequence[str]) -> Coverage:
    support = {name: dispatch.batching_support(name) for name in dispatch.aten_overloads()}
    reach, lost = Reach(set(), set()), []
    with Sandbox(session, partial(Session, session.options)) as sandbox:
        for op, check in ((op, check) for op in ops for check in _CHECKS):
            found = sandbox.run(_reach, op, check)
            if isinstance(found, Result):
                lost.append(f"{op} under {check}")
            else:
                reach.functions.update(found.functions)
                reach.overloads.update(found.overloads)
    functions = {
        namespace: {name: f"{namespace}.{name}" in reach.functions for name in _public(namespace)}
        for namespace in NAMESPACES
    }
    overloads = {name: (kind, name in reach.overloads) for name, kind in support.items()}
    device = session.options.device
    unreached = {
        name: "no sample calls it" if dispatch.runs_on(name, device) else f"no {device} kernel"
        for name, found in overloads.items()
        if found == ("rule", False)
    }
    return Coverage(functions, overloads, unreached, lost)


def _public(namespace: str) -> dict[str, Any]:
    members = vars(import_module(namespace))
    return {
        name: value
        for name, value in sorted(members.items())
        if not name.startswith("_")
        and (inspect.isbuiltin(value) or inspect.isfunction(value))
        and (value.__module__ or "torch").startswith("torch")
    }


@cache
def _names_by_id() -> dict[int, list[str]]:
    """The names of each public function, by its id and by the id of its code."""
    names: dict[int, list[str]] = defaultdict(list)
    for namespace in NAMESPACES:
        for name, function in _public(namespace).items():
            names[id(function)].append(f"{namespace}.{name}")
            if inspect.isfunction(function) and not function.__closure__:  # closures share code
                names[id(function.__code__)] = names[id(function)]
    return names


def _reach(session: Session, op: str, check: str) -> Reach:
    """A task for a sandbox, whose child ends without undoing `start_watching`."""
    functions: set[str] = set()
    batched = start_watching()
    with suppress(NotApplicable), watching_fallbacks(), without_reseeding():
        evaluator = session.evaluator(op)
        if check == _CHECKS[0]:
            functions = _functions_called(evaluator.pools[0])
        run_each_kind_of_case(evaluator, check)
    return Reach(functions, set(batched.all))


def _functions_called(pool: Pool) -> set[str]:
    names, called = _names_by_id(), set[str]()

    def note(function: object) -> None:
        called.update(names.get(id(function), ()))

    for function in (pool.op.fn, *pool.op.variants.values()):
        note(function)
    for sample in pool.runnable:
        tensors = [tensor.clone() for tensor in sample.tensors]
        with suppress(Exception), profiling_calls(note):
            sample.call_plainly(*tensors)
    return called
