"""Every reason for which a disagreement is no fault, and every way to lack an oracle."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.linalg import LinAlgError

from vmap_conformance.judge import derivatives, rounding, special
from vmap_conformance.judge.compare import difference_in_form, differing
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.refusals import is_needless_guard, refusal_code
from vmap_conformance.judge.ruling import has_constant_lanes, tolerance_of
from vmap_conformance.judge.undefined import cholesky_fails, writes_collide
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples.mutations.dtypes import python_scalars

_VALUES = About.REFERENCE | About.DIFFERENCES


class Excuse(NamedTuple):
    code: str
    about: About
    covers: Callable[[Dispute], Tensor | bool]  # which entries; for an error, whether at all
    reason: str


def _is_needless_guard(dispute: Dispute) -> bool:
    assert dispute.answer.error
    eager = dispute.sample.eager
    return is_needless_guard(
        dispute.answer.error, eager.draws, dispute.case.shares_a_written_tensor
    )


def _is_tensor_for_number(dispute: Dispute) -> bool:
    assert dispute.answer.error
    is_made_up = dispute.sample.derivation == "dtype" or python_scalars in dispute.sample.made_by
    return is_made_up and refusal_code(dispute.answer.error) == "data-dependent"


def _is_singular(dispute: Dispute) -> bool:
    is_linalg = isinstance(dispute.answer.error, LinAlgError)
    return is_linalg and dispute.trial.order > 0 and not dispute.sample.has_finite_outputs


def _refuses_these_strides(dispute: Dispute) -> bool:
    if Trait.NEEDS_STRIDES not in dispute.sample.op.traits or not dispute.case.layouts:
        return False
    return dispute.references.strided.error is not None and not dispute.references.plain.error


def _writes_the_same(dispute: Dispute) -> bool:
    if dispute.case.randomness:
        return False
    _, afterwards = dispute.references.plain.value
    return has_constant_lanes([afterwards[i] for i in dispute.sample.eager.mutated], 0)


def _has_no_definite_shape(dispute: Dispute) -> bool:
    if not any(layout.size == 0 for layout in dispute.case.layouts):
        return False
    other = dispute.references.on_zeros
    return not other.error and difference_in_form(other.value, dispute.wanted) is not None


def _equals_the_strided_loop(dispute: Dispute) -> Tensor | bool:
    if not dispute.case.layouts:
        return False
    strided = dispute.references.strided
    if strided.error or difference_in_form(dispute.answer.value, strided.value):
        return False
    return ~differing(dispute.answer.value, strided.value, tolerance_of(dispute.trial))


def _is_undefined(dispute: Dispute) -> bool:
    """Only derived samples are excused: an op's own samples are valid by definition."""
    sample = dispute.sample
    if change := dispute.case.special:
        lanes = [list(lane) for lane in sample.lanes]
        for lane in lanes:
            lane[change.position] = change.put_into(lane[change.position])
        sample = sample.derive("values", str(change), lanes=tuple(map(tuple, lanes)))
    if not sample.derivation:
        return False
    return writes_collide(sample) or (dispute.trial.order > 0 and cholesky_fails(sample))


# Tried in this order, each on the entries that the earlier ones have left.
EXCUSES = (
    Excuse(
        "needless-guard",
        About.RAISING,
        _is_needless_guard,
        "vmap guards against a draw or a write that this call does not make.",
    ),
    Excuse(
        "tensor-for-number",
        About.RAISING,
        _is_tensor_for_number,
        "The harness passed a 0-d tensor where the op reads a Python number, which a batch is not.",
    ),
    Excuse(
        "singular-matrix",
        About.RAISING,
        _is_singular,
        "The matrix is singular and the output infinite, so there is no derivative.",
    ),
    Excuse(
        "refused-strides",
        About.RAISING,
        _refuses_these_strides,
        "The eager op also refuses a lane with these strides.",
    ),
    Excuse(
        "same-write",
        About.RETURNING,
        _writes_the_same,
        "Every lane writes the same values, so sharing the tensor does no harm.",
    ),
    Excuse(
        "no-definite-shape",
        About.SHAPE,
        _has_no_definite_shape,
        "The shape depends on the data, and a batch of no lanes has none.",
    ),
    Excuse(
        "own-lane-overflow",
        About.REFERENCE,
        special.is_overflow_in_its_own_lane,
        "In the special value's lane: the loop overflows, drowns the entry, or agrees in float64.",
    ),
    Excuse(
        "out-of-bounds-read",
        About.REFERENCE | About.RAISING,
        special.reads_out_of_bounds,
        "Given this index, the eager kernel itself reads outside its input.",
    ),
    Excuse(
        "residue",
        _VALUES,
        rounding.is_residue,
        "The entry is zero but for the last bits of the numbers that cancel in it.",
    ),
    Excuse(
        "stopped-gradient",
        About.DIFFERENCES,
        derivatives.is_stopped_gradient,
        "`detach`, `no_grad` or `padding_idx` affects the entry, and it is right given that.",
    ),
    Excuse(
        "no-grad-in-forward-mode",
        _VALUES,
        derivatives.is_under_no_grad,
        "`no_grad` affects the entry, and is documented to stop reverse mode only.",
    ),
    Excuse(
        "not-smooth",
        About.DIFFERENCES,
        derivatives.are_differences_unsure,
        "The estimate of the entry moves with the step or the point, as at a kink or a jump.",
    ),
    Excuse(
        "nan-spread",
        _VALUES,
        derivatives.is_spread_nan,
        "The entry is NaN or infinite because another has no derivative.",
    ),
    Excuse(
        "ill-conditioned",
        _VALUES,
        rounding.is_ill_conditioned,
        "Moving the inputs by a few roundings moves this entry of the reference about as far.",
    ),
    Excuse(
        "rounding",
        _VALUES,
        rounding.is_lost_to_rounding,
        "The transform or the reference loses this much to rounding, as another precision shows.",
    ),
    Excuse(
        "autograd-is-wrong",
        About.REFERENCE,
        derivatives.is_autograd_wrong,
        "Finite differences or the other mode contradict plain autograd, and judge instead.",
    ),
    Excuse(
        "depends-on-strides",
        About.REFERENCE,
        _equals_the_strided_loop,
        "The eager op gives this same entry for a lane with these strides.",
    ),
    Excuse(
        "undefined",
        _VALUES,
        _is_undefined,
        "A derived sample writes twice to one index, or has no Cholesky factor.",
    ),
)

# Counted beside the excuses: the cases in which there was nothing to compare with.
MISSING_ORACLES = {
    "reference-raises": "The loop or plain autograd raises.",
    "reference-crashes": "The loop kills its process on this derived sample.",
    "loop-accepts": "The call was meant to be invalid, but the loop accepts it.",
    "no-output": "The op returns no tensor.",
    "all-nan": "Both sides are NaN in every entry.",
    "differences-off": "The gradient is not meant to be the derivative, so autograd is the truth.",
    "no-finite-differences": "The op raises beside its input, or is another function in float64.",
    "no-graph": "`torch.compile` found nothing to compile.",
    "lost-pin": "This release or dtype lacks a pinned sample.",
}
REASONS = {each.code: each.reason for each in EXCUSES} | MISSING_ORACLES


def excuse(dispute: Dispute) -> frozenset[str]:
    """Takes the excused entries out of `dispute.open`, and returns the codes that it used."""
    used = set()
    for each in EXCUSES:
        if dispute.about in each.about and dispute.open.any():
            covered = dispute.open & each.covers(dispute)
            if covered.any():
                used.add(each.code)
                dispute.open = dispute.open & ~covered
    return frozenset(used)
