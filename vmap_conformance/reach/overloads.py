"""The overloads that one op reaches, in plain calls and under the sweep's transforms."""

import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch

from vmap_conformance._torch import dispatch
from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.frames import is_in_vmap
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

# Two ways to run an op that are no checks, but are passed to `reach_of` in place of one.
PLAIN, DERIVATIVES = "plain", "derivatives"
# The other checks of vmap reach no further overloads.
FORWARD = (PLAIN, "vmap", "vmap_inplace", "vmap_random", "vmap_nested", "vmap_strides")
_HARNESS = ("vmap_conformance.transforms.", "vmap_conformance.checks.")


class Reach(NamedTuple):
    own: set[str]  # the overloads that the op's function calls directly
    all: set[str]


class BatchedCalls(NamedTuple):
    """The overloads that got a batched tensor."""

    all: set[str]
    by_the_op: set[str]  # without those that vmap or the check calls around the op


_seen = BatchedCalls(set(), set())
_registration = ExitStack()
_is_watching = False


def start_watching() -> BatchedCalls:
    """Returns empty sets, which fill from now on.

    The first call registers a kernel for every overload. That takes seconds, so the kernels stay
    until `stop_watching`, and forked children inherit them.
    """
    global _is_watching
    if not _is_watching:
        _registration.enter_context(dispatch.noting_batched_calls(_note))
        _is_watching = True
    for overloads in _seen:
        overloads.clear()
    return _seen


def stop_watching() -> None:
    global _is_watching
    _registration.close()
    _is_watching = False


def _note(overload: str) -> None:
    _seen.all.add(overload)
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals is vars(dispatch):
        caller = caller.f_back
    if not (is_in_vmap(caller) or caller.f_globals.get("__name__", "").startswith(_HARNESS)):
        _seen.by_the_op.add(overload)


def reach_of(session: Session, op: str, check: str) -> Reach:
    """A task for a sandbox."""
    batched = start_watching()
    with suppress(NotApplicable), watching_fallbacks(), without_reseeding():
        if check == PLAIN:
            return _plain_reach(session.evaluator(op))
        if check == DERIVATIVES:
            differentiate_under_vmap(session.evaluator(op).pools[0])
        else:
            run_each_kind_of_case(session.evaluator(op), check)
    return Reach(set(), set(batched.by_the_op))


def run_each_kind_of_case(evaluator: Evaluator, check: str) -> None:
    """Runs only the transform, for one choice of batch dims. Others reach nothing new."""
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
