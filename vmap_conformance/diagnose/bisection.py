"""Finds the first call whose result or derivative is wrong, by cutting the function short."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from vmap_conformance._torch.call_watch import watching_calls, with_functions_in_sight
from vmap_conformance._torch.levels import active_levels
from vmap_conformance.checks.case import Case
from vmap_conformance.diagnose.trace import Call, CallKey, CallKeys, results_of
from vmap_conformance.samples.differentiable import for_derivatives

_HUGE = 1e8  # larger entries, as in an attention mask, would hide errors in the others


class _EndOfPrefix(BaseException):
    """Not an Exception, so that the user's function cannot catch it by accident."""


def first_wrong_call(
    calls: Sequence[Call], case: Case, fails: Callable[[Case], bool], suspects: Collection[str]
) -> Call | None:
    """The last call of the shortest prefix of the function that fails.

    A prefix returns the results of all its calls, so every longer prefix fails too, and bisection
    works. `suspects` are places to try first.
    """
    calls = [call for call in calls if "empty" not in call.place.op]  # their results are undefined

    @cache
    def is_faulty(last: int) -> bool:
        keys = [call.key for call in calls[: last + 1]]
        prefix = _with_function(case, _cut_short(case.sample.fn, keys))
        return prefix is not None and fails(prefix)

    suspect = next((i for i, call in enumerate(calls) if str(call.place) in suspects), 0)
    if suspect and is_faulty(suspect) and not is_faulty(suspect - 1):
        return calls[suspect]
    start = 0
    while start < len(calls):  # short prefixes first, since they cost least
        last = min(4 * start + 3, len(calls) - 1)
        if is_faulty(last):
            return calls[bisect_left(range(last), True, lo=start, key=is_faulty)]
        start = last + 1
    return None


def _with_function(case: Case, function: Callable[..., Any]) -> Case | None:
    whole = replace(case.sample, fn=function, kept_outputs=None)
    sample = for_derivatives(whole) if case.wrt else whole
    if sample is None or sample.eager.fails:
        return None
    layouts = tuple(replace(layout, out_dim=0) for layout in case.layouts)
    return replace(case, sample=sample, layouts=layouts, focus=None)


def _cut_short(function: Callable[..., Any], wanted: Sequence[CallKey]) -> Callable[..., Any]:
    included = set(wanted)

    def prefix(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        keys, results = CallKeys(inspect.currentframe()), list[Tensor]()
        depth = len(active_levels())

        def on_call(called: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
            key, output = keys.of_current_call(called), proceed()
            # A tensor of a transform inside the function must not escape from that transform.
            if key in included and len(active_levels()) == depth:
                results.extend(map(_without_huge_entries, results_of(called, args, output)))
            if key == wanted[-1]:
                raise _EndOfPrefix
            return output

        with suppress(_EndOfPrefix), watching_calls(on_call):
            function(*args, **kwargs)
        return tuple(results)

    if any(place.op.endswith(".apply") for place, *_ in wanted):
        return lambda *args, **kwargs: with_functions_in_sight(lambda: prefix(*args, **kwargs))
    return prefix


def _without_huge_entries(result: Tensor) -> Tensor:
    """Always a copy, since a later call may write to the result."""
    return (
        result.where(~(result.abs() > _HUGE), 0) if result.is_floating_point() else result.clone()
    )
