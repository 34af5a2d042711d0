"""Runs one trial and says what it showed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.linalg import LinAlgError

from vmap_conformance.checks.case import Promise, Trial
from vmap_conformance.checks.forms import distribution_gap
from vmap_conformance.checks.randomness import MAX_GAP
from vmap_conformance.compare import (
    Difference,
    Tolerance,
    coarsest,
    difference,
    entries,
    largest,
    mismatches,
    tolerance_for,
    widened,
)
from vmap_conformance.errors import one_line
from vmap_conformance.internals.pytree import tree_leaves
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.sample import identical
from vmap_conformance.ops.undefined import cholesky_fails, writes_collide
from vmap_conformance.records.result import Status
from vmap_conformance.runner.references import (
    Attempt,
    References,
    are_in_double,
    attempt,
    in_double,
)
from vmap_conformance.runner.refusals import is_out_of_memory, is_precaution, refusal_code

_SCATTER_MARGIN = 32  # a few nudges underestimate how far rounding can move a result
_DOUBT_MARGIN = 20
_SMOOTH = 0.02  # how much of itself a derivative may change between nearby points
_NUMERIC_TOLERANCES = {1: 1e-6, 2: 1e-4}  # by the order of the derivative
_OF_VALUES = frozenset(["values", "nan", "derivative", "derivative-nan"])


@dataclass(frozen=True)
class Outcome:
    status: Status
    codes: frozenset[str] = frozenset()
    detail: str = ""
    compared: bool = False
    trivial: bool = False  # all that was compared is empty or constant
    got: Any = None
    want: Any = None
    by_numbers: bool = False  # `want` comes from finite differences


NO_VERDICT = Outcome(Status.UNTESTED)
_AGREES = Outcome(Status.PASS, compared=True)


def _outcome(status: Status, code: str, detail: str, **fields: Any) -> Outcome:
    return Outcome(status, frozenset([code]), detail, status is not Status.UNSUPPORTED, **fields)


def judge(trial: Trial, references: References, take_fallbacks: Callable[[], set[str]]) -> Outcome:
    take_fallbacks()
    got = attempt(trial, trial.real_forms())
    fallbacks = take_fallbacks()
    want = references.plain
    if got.error and is_out_of_memory(got.error) and not want.error:
        return _outcome(Status.CRASH, "out-of-memory", one_line(got.error))
    if trial.promise is Promise.REFUSES:
        return _judge_refusal(trial, got, want)
    if trial.promise is Promise.REJECTS and not want.error:
        return NO_VERDICT
    if want.error and trial.promise in (Promise.REJECTS, Promise.MIRRORS):
        return _judge_rejection(trial, got, want.error)
    if got.error:
        return _judge_error(trial, got.error, references)
    outcome = _judge_value(trial, got.value, references)
    if outcome.codes & _OF_VALUES and (_is_undefined(trial) or _is_wrong_in_double(trial) is False):
        return NO_VERDICT
    if outcome.status is Status.PASS and fallbacks:
        return replace(outcome, status=Status.FALLBACK, codes=frozenset(fallbacks))
    return outcome


def _is_undefined(trial: Trial) -> bool:
    """Whether deriving the sample took it out of the op's domain. Its own have no such excuse."""
    sample = trial.case.sample
    if not sample.derivation:
        return False
    return writes_collide(sample) or (trial.order > 0 and cholesky_fails(sample))


def _judge_refusal(trial: Trial, got: Attempt, want: Attempt) -> Outcome:
    if want.error:
        return NO_VERDICT
    if got.error:
        return _AGREES
    if trial.case.randomness:
        return _outcome(Status.ACCEPTS, "randomness", 'drew numbers under randomness="error"')
    if _has_constant_lanes([want.value[1][i] for i in trial.case.sample.eager.mutated], 0):
        return NO_VERDICT  # every lane writes the same, so sharing does no harm
    return _outcome(Status.ACCEPTS, "unbatched-self", "wrote several lanes into one tensor")


def _judge_rejection(trial: Trial, got: Attempt, wanted: Exception) -> Outcome:
    if got.error:
        return replace(_AGREES, trivial=trial.promise is Promise.MIRRORS)
    code = "autocast" if trial.case.autocast else trial.case.sample.derivation
    detail = f"returned where the loop raises {one_line(wanted)}"
    return _outcome(Status.ACCEPTS, code, detail, got=got.value)


def _judge_error(trial: Trial, error: Exception, references: References) -> Outcome:
    if is_precaution(error, trial.case.sample.eager.draws):
        return NO_VERDICT
    code = refusal_code(error)
    if code == "data-dependent" and trial.case.sample.derivation == "dtype":
        return NO_VERDICT  # a made-up 0-d tensor was taken for a Python number
    if code:
        return _outcome(Status.UNSUPPORTED, code, one_line(error))
    if references.plain.error:
        return NO_VERDICT
    if trial.order and isinstance(error, LinAlgError) and not trial.case.sample.has_finite_outputs:
        return NO_VERDICT  # as slogdet of a singular matrix, which has no derivative
    traits = trial.case.sample.op.traits
    if Trait.NEEDS_STRIDES in traits and trial.case.layouts and references.strided.error:
        return NO_VERDICT
    detail = f"raised {one_line(error)}"
    return _outcome(Status.ERROR, type(error).__name__.lower(), detail, want=references.plain.value)


def _judge_value(trial: Trial, got: Any, references: References) -> Outcome:
    if references.plain.error:
        return _judge_by_numbers(trial, got, references) or NO_VERDICT
    want = references.plain.value
    if not tree_leaves(want):
        return NO_VERDICT
    tolerance = tolerance_of(trial)
    is_unspecified = (
        trial.promise is Promise.DISTRIBUTION or Trait.UNINITIALISED in trial.case.sample.op.traits
    )
    found = difference(got, want, None if is_unspecified else tolerance)
    if found and found.kind == "shape" and _has_no_definite_shape(trial, references):
        return NO_VERDICT
    if found and found.kind not in ("values", "nan"):
        return _wrong(found, got, want)
    if trial.promise is Promise.DISTRIBUTION:
        return _judge_distribution(got, want)
    agrees = replace(_AGREES, trivial=is_unspecified or _is_trivial(trial, want))
    if trial.promise is Promise.DERIVATIVE:
        return _judge_derivative(trial, got, references, found, agrees)
    if found is None:
        return agrees
    strided = references.strided
    if not strided.error and difference(got, strided.value, tolerance) is None:
        return agrees  # the eager op itself depends on strides
    return NO_VERDICT if _is_noise(trial, got, references) else _wrong(found, got, want)


def _has_no_definite_shape(trial: Trial, references: References) -> bool:
    """Whether the shape depends on data of which, with no lanes, there is none."""
    if not any(layout.size == 0 for layout in trial.case.layouts) or references.on_zeros.error:
        return False
    return difference(references.on_zeros.value, references.plain.value, None) is not None


def _judge_derivative(
    trial: Trial, got: Any, references: References, found: Difference | None, agrees: Outcome
) -> Outcome:
    want = references.plain.value
    by_numbers = _judge_by_numbers(trial, got, references)
    if by_numbers and by_numbers.status is Status.WRONG:
        autograd_is_right = found and not _contradicts(trial, entries(want), references)
        if found and autograd_is_right:
            return _wrong(found, got, want, "; finite differences side with plain autograd")
        return by_numbers
    if found is None:
        return agrees
    if _contradicts(trial, entries(want), references):
        return by_numbers or NO_VERDICT  # the fault is autograd's, and the reverse checks show it
    is_noise = _is_noise(trial, got, references) and not _is_wrong_in_double(trial)
    return NO_VERDICT if is_noise else _wrong(found, got, want)


def _is_wrong_in_double(trial: Trial) -> bool | None:
    """The verdict on a derivative for the same inputs in float64; None if there is none.

    In a narrow dtype, two formulas overflow and lose digits differently, and differently on each
    processor. That can feign a fault, or hide one.
    """
    if trial.promise is not Promise.DERIVATIVE or are_in_double(trial.inputs):
        return None
    wide = replace(trial, inputs=[in_double(tensor) for tensor in trial.inputs])
    got = attempt(wide, wide.real_forms())
    if got.error:
        return None
    sample = trial.case.sample
    outputs = sample.try_eagerly(tuple(map(in_double, sample.tensors))).outputs  # may stay narrow
    references = References(wide, rounded_in=coarsest(y.dtype for y in outputs))
    return _judge_value(wide, got.value, references).status.is_fault


def _judge_by_numbers(trial: Trial, got: Any, references: References) -> Outcome | None:
    """What finite differences alone can say."""
    values, numeric = entries(got), references.numeric
    if numeric is None or numeric.shape != values.shape:
        return None
    if _is_near(trial, values, numeric):
        return replace(_AGREES, trivial=largest(numeric) < 1e-6)
    if not _contradicts(trial, values, references):
        return None
    found = difference(values, numeric, Tolerance(0, references.numeric_doubt))
    detail = f"{found and found.text} by finite differences; plain autograd does no better"
    code = "derivative" if values.isfinite().all() else "derivative-nan"
    return _outcome(Status.WRONG, code, detail, got=values, want=numeric, by_numbers=True)


def _is_near(trial: Trial, values: Tensor, numeric: Tensor) -> bool:
    limit = max(_NUMERIC_TOLERANCES[trial.order], 50 * max(tolerance_of(trial)))
    return bool(((values - numeric).abs() <= limit * (1 + largest(numeric))).all())


def _contradicts(trial: Trial, values: Tensor, references: References) -> bool:
    """Whether finite differences are sure that these are not the derivative."""
    numeric = references.numeric
    if numeric is None or not numeric.isfinite().all() or _is_near(trial, values, numeric):
        return False
    if largest(values - numeric) > _DOUBT_MARGIN * references.numeric_doubt:
        return True
    # A NaN is wrong where the op is finite and smooth. Elsewhere it may have spread from an entry
    # that has no derivative.
    is_smooth = references.numeric_doubt < _SMOOTH * max(largest(numeric), 1e-3)
    return is_smooth and trial.case.sample.has_finite_outputs and not values.isfinite().all()


def _is_noise(trial: Trial, got: Any, references: References) -> bool:
    """Whether rounding the inputs moves the reference as far as `got` is from it."""
    values, wanted = entries(got), entries(references.plain.value)
    wrong = mismatches(values, wanted, tolerance_of(trial))
    if not wrong.any():
        return False  # integers beyond 2**53, which differ though their entries do not
    crosses_modes = trial.promise is Promise.DERIVATIVE and trial.uses_forward_mode
    if trial.order and (crosses_modes or not trial.case.sample.has_finite_outputs):
        # Each way of differentiating spreads a NaN to other entries.
        wrong &= values.isfinite() & wanted.isfinite()
    reach = 0.0
    if crosses_modes:
        # One formula may cancel large numbers, as x - logsumexp(x), and do so alike when nudged.
        largest_input = largest(entries([x for x in trial.inputs if x.is_floating_point()]))
        reach = references.rounding * largest_input * max(1, largest(wanted))
    if trial.order:
        reach = max(reach, _SCATTER_MARGIN * references.own_error)
    for nudged in references.nudged:
        wrong &= nudged.isfinite() == wanted.isfinite()
        reach = max(reach, _SCATTER_MARGIN * largest(nudged - wanted))
    return bool(((values - wanted).abs()[wrong] <= reach).all())


def _judge_distribution(got: Any, want: Any) -> Outcome:
    pairs = [(g, w) for g, w in zip(tree_leaves(got), tree_leaves(want)) if w.numel()]
    gap = max((distribution_gap(*pair) for pair in pairs), default=0.0)
    if gap <= MAX_GAP:
        return replace(_AGREES, trivial=_has_constant_lanes(want, 0))
    detail = f"lanes are not independent draws of the loop's distribution (distance {gap:.2f})"
    return _outcome(Status.WRONG, "distribution", detail, got=got, want=want)


def _wrong(found: Difference, got: Any, want: Any, remark: str = "") -> Outcome:
    return _outcome(Status.WRONG, found.kind, found.text + remark, got=got, want=want)


def tolerance_of(trial: Trial) -> Tolerance:
    op = trial.case.sample.op
    default = tolerance_for(trial.precision)
    atol = default.atol if op.atol is None else op.atol
    rtol = default.rtol if op.rtol is None else op.rtol
    return Tolerance(rtol, atol + (op.backward_noise if trial.order else 0))


def _is_trivial(trial: Trial, want: Any) -> bool:
    if trial.order:
        return largest(entries(want)) < 1e-9
    layout = trial.case.layouts[0]
    if layout.size < 2 or trial.case.sample.in_place:
        return layout.size == 1 and not any(leaf.numel() for leaf in tree_leaves(want))
    return _has_constant_lanes(want, layout.out_dim)


def _has_constant_lanes(tree: Any, dim: int) -> bool:
    batches = [widened(leaf.movedim(dim, 0)) for leaf in tree_leaves(tree)]
    return all(identical(batch[1:], batch[:-1]) for batch in batches)
