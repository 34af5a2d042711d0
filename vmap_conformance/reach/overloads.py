"""The overloads that one op reaches, in plain calls and under the sweep's transforms."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch

from vmap_conformance._torch import dispatch
from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.opinfo_db import without_reseeding
from vmap_conformance._torch.overloads import overloads_of
from vmap_conformance.checks.case import Case
from vmap_conformance.checks.registry import check_named
from vmap_conformance.judge.answer import ask_transform
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.ops.tensors import copy_with_storage
from vmap_conformance.reach.derivatives import differentiate_under_vmap
from vmap_conformance.runner.evaluator import Evaluator, cases_of
from vmap_conformance.runner.session import Session
from vmap_conformance.samples.sample import Sample

# These two stand where a check does.
PLAIN, DERIVATIVES = "plain", "derivatives"
# The other checks of vmap repeat these ones' overloads.
FORWARD = (PLAIN, "vmap", "vmap_inplace", "vmap_random", "vmap_nested", "vmap_strides")
# What these call around an op says nothing of it.
_SCAFFOLDING = (
    *(f"vmap_conformance.{name}." for name in ("transforms", "checks")),
    "torch._functorch.vmap",
)


class Reach(NamedTuple):
    own: set[str]  # those that the op's function calls itself
    all: set[str]


_batched: set[str] | None = None  # while this process is watching


@contextmanager
def watching_batched_calls() -> Iterator[None]:
    """Registering takes seconds, so it is done once, and forked children inherit it."""
    global _batched
    _batched = noted = set()

    def note(name: str) -> None:
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals is vars(dispatch):
            caller = caller.f_back
        if not caller.f_globals.get("__name__", "").startswith(_SCAFFOLDING):
            noted.add(name)

    try:
        with dispatch.noting_batched_calls(note):
            yield
    finally:
        _batched = None


_for_good = ExitStack()  # of a spawned child, which inherits nothing


def reach_of(session: Session, op: str, check: str) -> Reach:
    """A task for a sandbox."""
    if _batched is None:
        _for_good.enter_context(watching_batched_calls())
    assert _batched is not None
    _batched.clear()
    with suppress(NotApplicable), watching_fallbacks(), without_reseeding():
        if check == PLAIN:
            return _plain_reach(session.evaluator(op))
        if check == DERIVATIVES:
            differentiate_under_vmap(session.evaluator(op).pools[0])
        else:
            run_each_kind_of_case(session.evaluator(op), check)
    return Reach(set(), set(_batched))


def run_each_kind_of_case(evaluator: Evaluator, check: str) -> None:
    """Without references, and in one layout only, since another reaches nothing new."""
    pool = evaluator.pools[0]
    kinds: dict[object, Case] = {}
    for case in cases_of(check, pool):
        if isinstance(case, Case):
            batched = tuple(layout.batched for layout in case.layouts)
            kinds.setdefault((case.sample, batched, case.wrt, case.randomness, case.strides), case)
    for case in kinds.values():
        ask_transform(check_named(check).trial(case, evaluator.setting(pool)))


def _plain_reach(evaluator: Evaluator) -> Reach:
    reach, pool = Reach(set(), set()), evaluator.pools[0]
    for sample in pool.select(pool.runnable, 60):
        seen = overloads_of(_call_of(sample))
        reach.own.update(seen.outermost)
        reach.all.update(seen.all, (kernel.name() for kernel in sample.kernels))  # type: ignore[attr-defined]
    return reach


def _call_of(sample: Sample) -> partial[object]:
    with torch.inference_mode():  # other tensors would still go through autograd
        return partial(sample.call_plainly, *map(copy_with_storage, sample.tensors))
