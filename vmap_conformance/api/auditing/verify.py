"""Verifies one call of a transform, aside from the program, and blames a disagreement."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

import batch_rules
from vmap_conformance._torch.hooks import DerivativeCall, TransformCall, VmapCall, intercepting
from vmap_conformance.api.auditing import lanes, slopes
from vmap_conformance.api.auditing.slopes import Verification
from vmap_conformance.diagnose.remedy import RULES_REPAIR_IT, known_remedies
from vmap_conformance.diagnose.single_call import Context, isolate_first_faulty
from vmap_conformance.diagnose.trace import Trace
from vmap_conformance.judge.ruling import Ruling
from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.results.result import Status
from vmap_conformance.runner.forked import can_fork, last_answer

CarryOn = Callable[[], Any]


class Verifier:
    """A transform inside another sees wrapped tensors, on which nothing can be verified.

    So the outer function is rerun on plain ones, inside `inner_calls`, where it is the outermost.
    That context yields a list, to which the disagreements of those calls are added.
    """

    def __init__(self, inner_calls: Callable[[], AbstractContextManager[list[str]]]) -> None:
        self._inner_calls = inner_calls
        self._is_warm = not can_fork()
        self._vjp: DerivativeCall | None = None  # the last call, if a vmap may yet pull it back

    def around(self, carry_on: CarryOn, call: TransformCall) -> Callable[[Any], Verification]:
        """To be called before the program makes the call. Give the result the call's output."""
        vjp, self._vjp = self._vjp, None
        if isinstance(call, DerivativeCall):
            self._vjp = call if call.kind == "vjp" else None
            self._warm_up()
            outcome = last_answer(partial(self._derivative, call), Verification())
            return lambda _: outcome
        choices = lanes.choices_for(call)
        found = [self._lane(call, x, n == len(choices)) for n, x in enumerate(choices, start=1)]
        # The vmap of jacrev runs only a backward pass, whose ops belong to the vjp before it.
        forward = partial(slopes.run_transform, vjp) if vjp and call.is_linear else carry_on
        return partial(_judge_vmap, carry_on, forward, call, list(zip(choices, found)))

    def _lane(
        self, call: VmapCall, choice: lanes.Choice, looks_inside: bool
    ) -> tuple[lanes.Lane, list[str]]:
        def answers() -> Iterator[tuple[lanes.Lane, list[str]] | None]:
            inner: list[str]
            try:
                with (
                    nullcontext() if self._is_warm else intercepting(_stop_at_a_derivative),
                    self._inner_calls() if looks_inside else nullcontext([]) as inner,
                ):
                    lane = lanes.recompute(call, choice)
                yield lane, inner
            except _NeedsWarmUp:
                yield None

        nothing: tuple[lanes.Lane, list[str]] | None = lanes.Lane(), []
        if answer := last_answer(answers, nothing):
            return answer
        self._warm_up()
        return self._lane(call, choice, looks_inside)

    def _warm_up(self) -> None:
        """The first derivative imports for seconds, which each child would do again."""
        if not self._is_warm:
            self._is_warm = True
            with suppress(Exception), warnings.catch_warnings(), preserved_rng():
                warnings.simplefilter("ignore")
                torch.func.hessian(torch.sum)(torch.ones(1))

    def _derivative(self, call: DerivativeCall) -> Iterator[Verification]:
        inner: list[str] = []

        @contextmanager
        def inner_calls() -> Iterator[None]:
            with self._inner_calls() as found:
                yield
            inner.extend(found)

        with torch.inference_mode(False):
            is_compared, text = slopes.verify(call, inner_calls())
            if inner or not text:  # what is wrong inside is the cause of what is wrong here
                yield Verification(is_compared or bool(inner), next(iter(inner), None))
                return
            yield Verification(True, text)

            def is_right() -> bool:
                return slopes.verify(call, nullcontext()) == (True, None)

            rerun = partial(slopes.run_transform, call)
            yield from (Verification(True, each) for each in _blamed(text, rerun, is_right))


class _NeedsWarmUp(BaseException):
    """No `except Exception` in the program may catch it."""


def _stop_at_a_derivative(carry_on: CarryOn, call: TransformCall) -> Any:
    if isinstance(call, DerivativeCall):
        raise _NeedsWarmUp
    return carry_on()


def _judge_vmap(
    carry_on: CarryOn,
    forward: CarryOn,
    call: VmapCall,
    found: list[tuple[lanes.Choice, tuple[lanes.Lane, list[str]]]],
    output: Any,
) -> Verification:
    for choice, (lane, _) in found:
        if text := lanes.disagreement(call, output, choice, lane):
            answers = partial(_confirmed, carry_on, forward, call, output, choice, lane, text)
            if confirmed := last_answer(answers, text):
                return Verification(True, confirmed)
    inner = [text for _, (_, texts) in found for text in texts]
    is_compared = any(lane.outputs is not None for _, (lane, _) in found)
    return Verification(is_compared or bool(inner), next(iter(inner), None))


def _confirmed(
    carry_on: CarryOn,
    forward: CarryOn,
    call: VmapCall,
    output: Any,
    choice: lanes.Choice,
    lane: lanes.Lane,
    text: str,
) -> Iterator[str]:
    """An empty text withdraws the disagreement."""
    with suppress(Exception):
        is_rounding = not lanes.disagreement(
            call, output, choice, lanes.with_precision(call, choice, lane)
        )
        if is_rounding or lanes.is_ill_conditioned(call, output, choice, lane):
            yield ""
            return

    def is_right() -> bool:
        again = lanes.recompute(call, choice)
        return lanes.disagreement(call, carry_on(), choice, again) is None

    yield from _blamed(text, forward, is_right)


def _blamed(text: str, rerun: CarryOn, is_right: Callable[[], bool]) -> Iterator[str]:
    """The text with where the fault arises, and then with the remedies as well."""
    trace, known = Trace(), list[str]()
    with suppress(Exception):
        trace.around(rerun)()
    if found := isolate_first_faulty(trace.calls, Context(), _is_wrong):
        text += f"\nwhere   {found.call.place}"
        known += known_remedies(found.call.place, found.ruling, [found.check])
        yield text
    with suppress(Exception), batch_rules.enabled():
        known[:0] = [RULES_REPAIR_IT] * is_right()
    yield "\nremedy  ".join([text, *known])


def _is_wrong(ruling: Ruling) -> bool:
    is_wrong = ruling.status is Status.WRONG and "dtype" not in ruling.codes
    return is_wrong or "custom-op-zero-tangent" in ruling.codes
