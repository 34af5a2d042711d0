"""Verifies one call of a transform in a forked child, and blames a disagreement."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial

import torch

import batch_rules
from batch_rules.control_flow.state import State
from vmap_conformance._torch.default_device import default_device_set_aside
from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.hooks import DerivativeCall, TransformCall, VmapCall
from vmap_conformance.api.auditing.recorded_calls import RecordedCall
from vmap_conformance.api.auditing.report import EMPTY_BATCH, Verification
from vmap_conformance.diagnose.remedy import RULES_REPAIR_IT, known_remedies, warm_up
from vmap_conformance.diagnose.single_call import Context, isolate_first_faulty
from vmap_conformance.diagnose.trace import Trace
from vmap_conformance.errors import UsageError, one_line
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.knowledge.glossary import EXCUSES
from vmap_conformance.ops.captured_state import CapturedState
from vmap_conformance.ops.validation import require_repeatable
from vmap_conformance.results.result import Status
from vmap_conformance.runner.forked import can_fork, last_answer

_DIED = Verification(unverified="the forked process that recomputes the call died or hung")
_NOT_UNDONE = Verification(
    unverified="recomputing the call advanced an iterator, which the program will see. "
    "Pass the items in as arguments"
)

InnerCalls = Callable[[], AbstractContextManager[dict[Hashable, Verification]]]


class Verifier:
    """A transform inside another sees wrapped tensors, on which nothing can be verified.

    So the outer function is rerun on plain ones, inside `inner_calls`, where it is the outermost.
    That context yields what came of verifying those calls.
    """

    def __init__(self, inner_calls: InnerCalls) -> None:
        self._inner_calls = inner_calls
        self._vjp: DerivativeCall | None = None  # the last call, if a vmap may yet pull it back

    @default_device_set_aside()
    def verify(self, call: TransformCall, seed: int) -> Verification:
        """To be called before the program makes the call."""
        vjp, self._vjp = self._vjp, None
        if isinstance(call, DerivativeCall):
            self._vjp = call if call.kind == "vjp" else None
        elif call.size == 0:
            return EMPTY_BATCH
        # The vmap of jacrev runs only a backward pass, whose ops belong to the vjp before it.
        to_trace = vjp if vjp and isinstance(call, VmapCall) and call.is_linear else call
        warm_up()
        # Without a fork, the reruns must not leave the program's variables changed.
        arguments = call.args if isinstance(call, DerivativeCall) else call.leaves
        state = None if can_fork() else State(call.func, [*arguments, call.kwargs])
        found = last_answer(partial(self._verifications, call, to_trace, seed), _DIED)
        try:
            if state:
                state.restore()
        except RuntimeError:
            return _NOT_UNDONE
        return found

    def _verifications(
        self, call: TransformCall, to_trace: TransformCall, seed: int
    ) -> Iterator[Verification]:
        """Each says more than the one before, so a crash in blaming loses only the blame."""
        with CapturedState() as captured, watching_fallbacks(), torch.inference_mode(False):
            recorded = RecordedCall(call, captured, seed)
            try:
                found, is_inner = self._compare(recorded, captured, call.kind)
            except Exception as error:  # the judge catches what the program's function raises
                found, is_inner = Verification(harness_error=one_line(error)), False
            yield found
            if found.disagreement and not is_inner:
                traced = recorded if to_trace is call else RecordedCall(to_trace, captured, seed)
                yield from map(Verification, _blamed(found.disagreement, traced, recorded))

    def _compare(
        self, recorded: RecordedCall, captured: CapturedState, kind: str
    ) -> tuple[Verification, bool]:
        """Also whether it is that of an inner call, which is the cause of what is wrong here."""
        try:
            recorded.first_run()
            with self._inner_calls() as inner:
                recorded.run_plainly()
        except Exception as error:
            return Verification(
                f"the plain call raises {one_line(error)}, but {kind} returned"
            ), True
        for each in inner.values():
            if each.disagreement or each.harness_error:
                return each, True
        try:
            require_repeatable("the function", recorded.run_plainly, captured)
        except UsageError as error:
            return Verification(unverified=str(error)), False
        found = _summed_up(recorded.rulings(), recorded.description)
        doubts = (each for each in inner.values() if each.unverified and each != EMPTY_BATCH)
        return found if any(found) else next(doubts, found), False


def _summed_up(rulings: Iterable[Ruling], description: str) -> Verification:
    undecided = []
    for ruling in rulings:
        if ruling.status is Status.ACCEPTS or _is_wrong(ruling, dtype_counts=True):
            return Verification(f"{description}: {ruling.detail}")
        undecided.append(None if ruling.status.works else ruling)
    if not (all(undecided) and undecided[0]):
        return Verification()
    reasons = (EXCUSES[code] for code in sorted(undecided[0].excused))
    return Verification(unverified=undecided[0].detail or " ".join(reasons))


def _blamed(text: str, traced: RecordedCall, recorded: RecordedCall) -> Iterator[str]:
    """The text with where the fault arises, and then with the remedies as well."""
    trace, known = Trace(), list[str]()
    with suppress(Exception):  # the calls up to the error are still worth trying
        trace.around(traced.run_transform)()
    if found := isolate_first_faulty(trace.calls, Context(), _is_wrong):
        text += f"\nwhere   {found.call.place}"
        checks = found.check, found.check.replace("jvp", "jacfwd")  # the Jacobians are recorded
        known += known_remedies(found.call.place, found.ruling, checks)
        yield text
    with batch_rules.enabled():
        if not any(_summed_up(recorded.rulings(), "")):
            known.insert(0, RULES_REPAIR_IT)
    yield "\nremedy  ".join([text, *known])


def _is_wrong(ruling: Ruling, dtype_counts: bool = False) -> bool:
    return ruling.status is Status.WRONG and (dtype_counts or "dtype" not in ruling.codes)
