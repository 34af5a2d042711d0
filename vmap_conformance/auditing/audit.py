"""Watches a running program's transforms for fallbacks, known faults and wrong results."""

import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from vmap_conformance.auditing import verify as verification
from vmap_conformance.auditing.findings import Findings, known_faults
from vmap_conformance.internals.fallbacks import (
    captured_stderr,
    enable_fallback_warnings,
    fallbacks_named_in,
)
from vmap_conformance.internals.hooks import VmapCall, intercepting

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_HARNESS = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = (contextmanager.__code__.co_filename, warnings.__file__)
_NOT_THE_PROGRAM = (_TORCH, _HARNESS, *_STANDARD_LIBRARY)
_PLUMBING = (_HARNESS, _TORCH + "_")  # the ops that torch's private modules call are not the user's


@contextmanager
def audit(verify: bool = False) -> Iterator[Findings]:
    """Yields the findings, which fill as the block runs.

    With `verify`, the first lanes of each vmap call are also recomputed by a loop.
    """
    auditor = _Auditor(verify)
    with intercepting(auditor.around_vmap, auditor.around_derivative):
        yield auditor.findings


def _call_site(frame: FrameType | None) -> str:
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "unknown"


def _functions_of(ops: Iterable[str]) -> dict[int | str, str]:
    """Op names by what a profiler is told: the id of a builtin or of code, or a method's name."""
    found: dict[int | str, str] = {}
    for op in ops:
        with suppress(AttributeError):
            function = attrgetter(op)(torch)
            found[id(getattr(inspect.unwrap(function), "__code__", function))] = op
        if hasattr(torch.Tensor, op):
            found |= {op: op, f"{op}_": op}
    return found


class _Auditor:
    def __init__(self, verify: bool) -> None:
        self.findings = Findings(verified=0 if verify else None)
        self._functions = _functions_of(known_faults())
        self._is_watching = False
        self._vmap_depth = 0
        self._take_stderr: Callable[[], str] = str
        self._other_stderr = ""

    def around_derivative(self, carry_on: Callable[[], Any]) -> Any:
        with self._watching():
            return carry_on()

    def around_vmap(self, carry_on: Callable[[], Any], call: VmapCall) -> Any:
        # An inner vmap sees batched data; it is verified when the outer one's lanes are rerun.
        lanes = self._recompute(call) if self._vmap_depth == 0 else []
        self.findings.vmap_calls += 1
        self._vmap_depth += 1
        try:
            with self._watching():
                output = carry_on()
        finally:
            self._vmap_depth -= 1
        if any(lane.outputs is not None or lane.error for lane in lanes):
            self.findings.verified = (self.findings.verified or 0) + 1
            if text := verification.disagreement(call, output, lanes):
                self.findings.disagreements.setdefault(_call_site(inspect.currentframe()), text)
        return output

    def _recompute(self, call: VmapCall) -> list[verification.Lane]:
        if self.findings.verified is None:
            return []
        findings, self.findings = self.findings, Findings(verified=0)  # a rerun is not counted
        try:
            lanes = verification.recompute(call, lambda: dict(self.findings.disagreements))
        finally:
            self.findings = findings
        for lane in lanes:
            for site, text in (lane.inner or {}).items():
                findings.disagreements.setdefault(site, text)
        return lanes

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """A profiler sees the calls: a torch function mode would turn fast paths off."""
        if self._is_watching:
            yield
            return
        enable_fallback_warnings()
        profiler, self._is_watching = sys.getprofile(), True
        try:
            with warnings.catch_warnings(), captured_stderr() as self._take_stderr:
                warnings.filterwarnings("always", "There is a performance drop")
                warnings.showwarning = self._on_warning(warnings.showwarning)
                if profiler is None:
                    sys.setprofile(self._on_event)
                try:
                    yield
                finally:
                    if profiler is None:
                        sys.setprofile(None)
                    self._read_stderr(inspect.currentframe())
        finally:
            self._is_watching = False
            sys.stderr.write(self._other_stderr)
            self._other_stderr = ""

    def _on_warning(self, show: Callable[..., None]) -> Callable[..., None]:
        def on_warning(message: Any, *args: Any, **kwargs: Any) -> None:
            if not self._count_fallbacks(str(message), inspect.currentframe()):
                show(message, *args, **kwargs)

        return on_warning

    def _read_stderr(self, frame: FrameType | None) -> None:
        for line in self._take_stderr().splitlines(keepends=True):
            if not self._count_fallbacks(line, frame):
                self._other_stderr += line

    def _count_fallbacks(self, text: str, frame: FrameType | None) -> bool:
        overloads = fallbacks_named_in(text)
        self.findings.fallbacks.update((name, _call_site(frame)) for name in overloads)
        return bool(overloads)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "return" and frame.f_code.co_name == "__call__":
            self._read_stderr(frame)  # where an op called through torch.ops warns
        elif event == "call":
            self._count_use(frame.f_code, frame)
        elif event == "c_call":
            is_method = isinstance(getattr(function, "__self__", None), torch.Tensor)
            self._count_use(function.__name__ if is_method else function, frame)

    def _count_use(self, function: Any, frame: FrameType) -> None:
        op = self._functions.get(function if isinstance(function, str) else id(function))
        caller = frame.f_back if function is frame.f_code else frame
        if op and caller and not caller.f_code.co_filename.startswith(_PLUMBING):
            self.findings.faulty_ops.setdefault(op, Counter())[_call_site(frame)] += 1
