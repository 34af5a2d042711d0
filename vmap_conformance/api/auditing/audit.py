"""Watches a running program's transforms for fallbacks, known faults and wrong results."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from vmap_conformance._torch.batch_rules_hooks import are_rules_on, intercepting_their_vmap
from vmap_conformance._torch.call_watch import watching_calls
from vmap_conformance._torch.hooks import TransformCall, function_under_transforms, intercepting
from vmap_conformance._torch.levels import is_under_a_transform
from vmap_conformance.api.auditing.exposure import possible_faults
from vmap_conformance.api.auditing.fallbacks import counting_fallbacks
from vmap_conformance.api.auditing.report import Findings, Verification
from vmap_conformance.api.auditing.verify import Verifier
from vmap_conformance.diagnose.location import (
    frames_below,
    is_made_by_a_transform,
    name_of,
    users_sites,
)
from vmap_conformance.errors import one_line

_MAX_WATCHED = 8  # calls of one site, each with other shapes
_ALWAYS_VERIFIED = 4  # calls of one site; after these, the 8th, the 16th and so on


@contextmanager
def audit(verify: bool = False) -> Iterator[Findings]:
    """Yields the findings, which fill as the block runs.

    With `verify`, calls at each site are also held against a loop or, if they are derivatives,
    against plain autograd and finite differences.
    """
    with auditing(verify, on_news=lambda findings: None) as findings:
        yield findings


@contextmanager
def auditing(verify: bool, on_news: Callable[[Findings], None]) -> Iterator[Findings]:
    """`on_news` is called after each call of a transform that was watched or verified."""
    auditor = _Auditor(verify, on_news)
    with intercepting(auditor.around), intercepting_their_vmap(auditor.around):
        yield auditor.findings


def _call_site() -> str:
    return next(iter(users_sites(frames_below())), "unknown")


class _Auditor:
    def __init__(self, verify: bool, on_news: Callable[[Findings], None]) -> None:
        self.findings = Findings(verified=0 if verify else None)
        self._on_news = on_news
        self._verifier = Verifier(partial(self._rerunning, True)) if verify else None
        self._calls_by_origin: Counter[Hashable] = Counter()
        self._shapes_by_origin: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._depth = 0  # of the transforms that the program is in
        self._is_rerun = False  # the calls are the audit's own, and are not counted
        self._inner: dict[Hashable, Verification] | None = None  # if set, a rerun's are verified

    def around(self, carry_on: Callable[[], Any], call: TransformCall) -> Any:
        if self._is_rerun:
            return self._around_rerun(carry_on, call)
        self.findings.vmap_calls += call.kind == "vmap"
        if self._depth or is_under_a_transform():
            return carry_on()
        origin, site = _origin(call), _call_site()
        self._calls_by_origin[origin] += 1
        count, seen = self._calls_by_origin[origin], self._shapes_by_origin[origin]
        shapes = tuple(getattr(leaf, "shape", None) for leaf in call.leaves), are_rules_on()
        is_new = shapes not in seen and len(seen) < _MAX_WATCHED
        seen.update([shapes] * is_new)
        is_due = is_new or count <= _ALWAYS_VERIFIED or count.bit_count() == 1
        is_open = site not in self.findings.disagreements
        found = self._verified(call, seed=count) if is_due and is_open else None
        try:
            with self._watching(with_ops=is_new):
                output = carry_on()
            if found:  # a call that raises has told the program so itself
                self.findings.add_verification(site, found)
        finally:
            if is_due:
                self._on_news(self.findings)
        return output

    def _verified(self, call: TransformCall, seed: int) -> Verification | None:
        with self._rerunning(False):
            return self._verifier.verify(call, seed) if self._verifier else None

    def _around_rerun(self, carry_on: Callable[[], Any], call: TransformCall) -> Any:
        inner = self._inner
        if inner is None or is_under_a_transform() or (origin := _origin(call)) in inner:
            return carry_on()
        found = self._verified(call, seed=0)
        with self._rerunning(False):
            output = carry_on()
        inner[origin] = found or Verification()
        return output

    @contextmanager
    def _rerunning(self, verifies_calls: bool) -> Iterator[dict[Hashable, Verification]]:
        before, inner = (self._is_rerun, self._inner), dict[Hashable, Verification]()
        self._is_rerun, self._inner = True, inner if verifies_calls else None
        try:
            yield inner
        finally:
            self._is_rerun, self._inner = before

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
        try:
            name = name_of(function)
            faults = possible_faults(name, args, kwargs, raised, are_rules_on())
            if faults and not is_made_by_a_transform(frames_below()):
                self.findings.add_exposure(name, _call_site(), faults, are_rules_on())
        except Exception as error:  # a bug of ours must not end the program
            self.findings.harness_errors.setdefault(_call_site(), one_line(error))


def _origin(call: TransformCall) -> Hashable:
    """The call's site, told apart by the way there and by the function, for a shared helper."""
    function = function_under_transforms(call.func)
    owner = getattr(function, "__self__", None)
    code = getattr(function, "__code__", getattr(function, "__name__", type(function)))
    return users_sites(frames_below()), call.kind, code, owner if isinstance(owner, type) else None
