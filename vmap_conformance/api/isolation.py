"""Runs the checks of one function in a forked child, so that a crash costs one result."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from vmap_conformance.api.report import ReportEntry
from vmap_conformance.errors import HarnessError, UsageError
from vmap_conformance.results.result import Status
from vmap_conformance.runner.breadcrumb import Breadcrumb
from vmap_conformance.runner.forked import ChildDied, in_a_child
from vmap_conformance.samples.crash_reporter import CrashReporter
from vmap_conformance.text import printable

_MAX_CRASHING_PROBES = 20
ON_THE_EXAMPLE = "a plain call on the example"


class Progress(NamedTuple):
    """One more check is done."""

    entry: ReportEntry
    samples_left_out: int = 0


# Given the checks that are left and the entries so far.
RunChecks = Callable[[Sequence[str], Sequence[ReportEntry], CrashReporter], Iterator[Progress]]


def isolated(run: RunChecks, checks: Sequence[str]) -> list[Progress]:
    """After a crash a new child goes on with the next check, or past an input that we made up."""
    crumb, deadly = Breadcrumb(multiprocessing.get_context("fork")), set[str]()
    crumb.deadly_probes = deadly
    done: list[Progress] = []
    while left := checks[len(done) :]:
        crumb.announce(ON_THE_EXAMPLE)
        task = partial(run, left, [each.entry for each in done], crumb)
        try:
            for message in in_a_child(partial(_with_errors_as_messages, task)):
                if isinstance(message, Exception):
                    raise message
                done.append(message)
        except ChildDied as death:
            if crumb.is_probe and len(deadly) < _MAX_CRASHING_PROBES:
                deadly.add(crumb.text)
            else:
                count = len(checks) if crumb.text == ON_THE_EXAMPLE else len(done) + 1
                done += [_crash(name, crumb.text, death) for name in checks[len(done) : count]]
    return done


def _with_errors_as_messages(
    task: Callable[[], Iterator[Progress]],
) -> Iterator[Progress | Exception]:
    try:
        yield from task()
    except (UsageError, HarnessError) as error:
        yield error
    except Exception:
        yield HarnessError(traceback.format_exc())


def _crash(check: str, case: str, death: ChildDied) -> Progress:
    explanation = printable(f"{check}: crash\n  case    {case}\n  result  {death}")
    return Progress(ReportEntry(check, Status.CRASH, "", 0, str(death), explanation, fails=True))
