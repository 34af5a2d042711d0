"""Watches a running program's transforms for fallbacks, known faults and wrong results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from vmap_conformance._torch.batch_rules_hooks import are_rules_on, intercepting_their_vmap
from vmap_conformance._torch.call_watch import watching_calls
from vmap_conformance._torch.hooks import TransformCall, function_under_transforms, intercepting
from vmap_conformance._torch.levels import is_under_a_transform
from vmap_conformance.api.auditing.audit_report import Findings
from vmap_conformance.api.auditing.exposure import possible_faults
from vmap_conformance.api.auditing.fallbacks import counting_fallbacks
from vmap_conformance.api.auditing.verify import Verifier
from vmap_conformance.diagnose.location import (
    frames_below,
    is_made_by_a_transform,
    name_of,
    users_sites,
)

_MAX_WATCHED = 8  # calls of one site, each with other shapes


@contextmanager
def audit(verify: bool = False) -> Iterator[Findings]:
    """Yields the findings, which fill as the block runs.

    With `verify`, the first call at each site is also held against a loop or, if it is a
    derivative, against plain autograd and finite differences.
    """
    auditor = _Auditor(verify)
    with intercepting(auditor.around), intercepting_their_vmap(auditor.around):
        yield auditor.findings


def _call_site() -> str:
    return next(iter(users_sites(frames_below())), "unknown")


class _Auditor:
    def __init__(self, verify: bool) -> None:
        self.findings = Findings(verified=0 if verify else None)
        self._verifier = Verifier(self._verifying_inner_calls) if verify else None
        self._shapes_by_origin: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._depth = 0  # of the transforms that the program is in
        self._is_rerun = False  # the calls are the audit's own, and are not counted
        self._inner_disagreements: list[str] | None = None  # if set, a rerun's calls are verified

    def around(self, carry_on: Callable[[], Any], call: TransformCall) -> Any:
        if self._is_rerun:
            return self._around_rerun(carry_on, call)
        self.findings.vmap_calls += call.kind == "vmap"
        if self._depth or is_under_a_transform():
            return carry_on()
        seen = self._shapes_by_origin[_origin(call)]
        judge = None if seen else self._before(carry_on, call)
        shapes = tuple(getattr(leaf, "shape", None) for leaf in call.leaves), are_rules_on()
        is_new = shapes not in seen and len(seen) < _MAX_WATCHED
        seen.update([shapes] * is_new)
        with self._watching(with_ops=is_new):
            output = carry_on()
        if judge:
            is_compared, text = judge(output)
            self.findings.add_verification(_call_site(), is_compared, text)
        return output

    def _before(self, carry_on: Callable[[], Any], call: TransformCall) -> Any:
        """None, or a function that verifies the call's output."""
        if self._verifier is None:
            return None
        with self._rerunning(None):
            judge = self._verifier.around(carry_on, call)

        def after(output: Any) -> Any:
            with self._rerunning(None):
                return judge(output)

        return after

    def _around_rerun(self, carry_on: Callable[[], Any], call: TransformCall) -> Any:
        found, origin = self._inner_disagreements, None
        if found is not None and not found and not is_under_a_transform():
            origin = "inner", _origin(call)
        if found is None or origin is None or origin in self._shapes_by_origin:
            return carry_on()
        self._shapes_by_origin[origin] = set()
        judge = self._before(carry_on, call)
        with self._rerunning(None):
            output = carry_on()
        if text := judge(output).disagreement:
            found.append(text)
        return output

    def _verifying_inner_calls(self) -> Any:
        return self._rerunning([])

    @contextmanager
    def _rerunning(self, inner_disagreements: list[str] | None) -> Iterator[Any]:
        before = self._is_rerun, self._inner_disagreements
        self._is_rerun, self._inner_disagreements = True, inner_disagreements
        try:
            yield inner_disagreements
        finally:
            self._is_rerun, self._inner_disagreements = before

    @contextmanager
    def _watching(self, with_ops: bool) -> Iterator[None]:
        """Watching each op is slow, so a call like an earlier one is watched for fallbacks only."""
        with ExitStack() as stack:
            read_stderr = stack.enter_context(counting_fallbacks(self._count_fallback))
            if with_ops:
                stack.enter_context(watching_calls(partial(self._on_op, read_stderr)))
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _count_fallback(self, overload: str) -> None:
        self.findings.fallbacks[overload, _call_site()] += 1

    def _on_op(
        self, read_stderr: Callable[[], None], function: Any, args: Any, kwargs: Any, carry_on: Any
    ) -> Any:
        try:
            output = carry_on()
        except Exception:
            self._note_exposure(function, args, kwargs, raised=True)
            raise
        read_stderr()
        self._note_exposure(function, args, kwargs, raised=False)
        return output

    def _note_exposure(self, function: Any, args: Any, kwargs: Any, raised: bool) -> None:
        with suppress(Exception):  # an odd argument must not end the program
            name = name_of(function)
            faults = possible_faults(name, args, kwargs, raised, are_rules_on())
            if faults and not is_made_by_a_transform(frames_below()):
                self.findings.add_exposure(name, _call_site(), faults, are_rules_on())


def _origin(call: TransformCall) -> Hashable:
    """The call's site, told apart by the way there and by the function, for a shared helper."""
    function = function_under_transforms(call.func)
    owner = getattr(function, "__self__", None)
    code = getattr(function, "__code__", getattr(function, "__name__", type(function)))
    return users_sites(frames_below()), call.kind, code, owner if isinstance(owner, type) else None
