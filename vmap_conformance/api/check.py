"""`check` and `assert_conforms`: the sweep's engine, on one function."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from vmap_conformance.api.report import CheckResult, Report
from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.internals.fallbacks import watching_fallbacks
from vmap_conformance.ops.op import Example, Op
from vmap_conformance.ops.seeding import preserved_rng, seed_globally
from vmap_conformance.ops.user import as_arguments, from_callable
from vmap_conformance.records.options import select
from vmap_conformance.records.result import CHECK_NAMES, Status
from vmap_conformance.reports.explain import explain, rules_of
from vmap_conformance.runner import limitations
from vmap_conformance.runner.evaluate import Evaluator

# These make up inputs unlike the example: no lanes, invalid shapes, other dtypes. Many of torch's
# own rules fail on them, which a function that has no rule of its own cannot help.
_BEYOND_THE_EXAMPLE = ("vmap_empty", "vmap_errors", "vmap_dtypes")


def check(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    checks: str | Sequence[str] | None = None,
    seed: int = 0,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    unbatched: Collection[int | str] = (),
    allow_fallback: bool = True,
) -> Report:
    """Checks a function or module against loops and plain autograd.

    Args:
        fn: Any callable, with pytrees in and out.
        args: One unbatched example, or a function of no arguments that draws one with torch's RNG.
        kwargs: Keyword arguments. Tensors among them are batched too.
        checks: Names or globs. The default is all.
        seed: The seed of lanes, tangents and cotangents.
        rtol, atol: Tolerances in place of those that follow the dtype.
        unbatched: Positions or names of the arguments that are never batched or differentiated.
        allow_fallback: If False, a `fallback` fails too.

    Raises:
        ValueError: The example fails eagerly, holds no tensor, or allows no comparison.
    """
    if not callable(fn):
        raise UsageError(f"expected a function or module to check, got {type(fn).__name__}")
    if any(limit is not None and not limit >= 0 for limit in (rtol, atol)):
        raise UsageError(f"tolerances cannot be negative: rtol={rtol}, atol={atol}")
    patterns = checks if checks is None or isinstance(checks, str) else ",".join(checks)
    names = select("check", patterns, CHECK_NAMES)
    with preserved_rng(), torch.inference_mode(False):
        seed_globally("cpu", seed)
        op = replace(_op(fn, args, dict(kwargs or {}), unbatched), rtol=rtol, atol=atol)
        evaluator = Evaluator(op, seed)
        asked_for = (patterns or "").split(",")
        results = [_result(evaluator, name, name in asked_for, allow_fallback) for name in names]
    report = Report(op.name, results)
    if checks is None:
        _require_comparisons(report)
    return report


def assert_conforms(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    checks: str | Sequence[str] | None = None,
    seed: int = 0,
    **options: Any,
) -> None:
    """Raises AssertionError on any fault. It takes the arguments of `check`."""
    __tracebackhide__ = True
    report = check(fn, args, kwargs, checks, seed, **options)
    if report.failures:
        raise AssertionError(repr(report))
    _require_comparisons(report)


def _op(fn: Any, args: Any, kwargs: dict[str, Any], unbatched: Collection[int | str]) -> Op:
    def examples() -> list[Example]:
        return [Example(as_arguments(args() if callable(args) else args), kwargs)]

    owner = getattr(fn, "__self__", None)
    named = owner if isinstance(owner, type) else fn
    name = getattr(named, "__name__", None) or getattr(fn, "_name", None) or type(fn).__name__
    with watching_fallbacks():
        op = from_callable(name, fn, examples)
    count = len(examples()[0].args)
    shift = isinstance(fn, torch.nn.Module)  # its state comes first
    keys = {_argument_key(fn, key, count, kwargs) for key in _as_collection(unbatched)}
    return replace(op, unbatched=frozenset(k + shift if isinstance(k, int) else k for k in keys))


def _as_collection(keys: Any) -> Collection[int | str]:
    return [keys] if isinstance(keys, int | str) else keys


def _argument_key(fn: Any, key: int | str, count: int, kwargs: dict[str, Any]) -> int | str:
    if key in kwargs or (isinstance(key, int) and -count <= key < count):
        return key if isinstance(key, str) else key % count
    try:
        signature = inspect.signature(getattr(fn, "_init_fn", getattr(fn, "forward", fn)))
        positional = list(signature.parameters)[:count]
    except (TypeError, ValueError):
        positional = []
    if key not in positional:
        raise unknown("argument", str(key), [*map(str, range(count)), *positional, *kwargs])
    return positional.index(str(key))


def _result(evaluator: Evaluator, name: str, was_named: bool, allow_fallback: bool) -> CheckResult:
    explanation = explain(evaluator, name)
    result = explanation.result
    is_limitation = not limitations.CODES.isdisjoint(result.reason.split())
    if result.status.is_fault and name in _BEYOND_THE_EXAMPLE and not was_named:
        is_limitation = "vmap" not in rules_of(evaluator.pools[0].own[0])
    is_slow = result.status is Status.FALLBACK and not allow_fallback
    return CheckResult(
        name,
        result.status,
        result.reason,
        result.cases,
        result.detail,
        str(explanation),
        explanation.script,
        is_limitation,
        fails=is_slow or (result.status.is_fault and not is_limitation),
    )


def _require_comparisons(report: Report) -> None:
    # That both sides reject a made-up input says nothing of the example.
    telling = [r for r in report.values() if r.check not in _BEYOND_THE_EXAMPLE[1:]]
    if not report.failures and not any(r.cases for r in telling or report.values()):
        reasons = sorted({result.reason for result in report.values()} - {"", "trivial"})
        raise UsageError(f"nothing could be compared for {report.name}: {', '.join(reasons)}")
