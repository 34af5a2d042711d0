"""The reasons, other than precision, for which a disagreement is no fault."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import LinAlgError

from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.judge import no_derivative
from vmap_conformance.judge.compare import difference_in_form, entries, widened
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.estimate import gap
from vmap_conformance.judge.refusals import is_needless_guard, refusal_code
from vmap_conformance.judge.ruling import has_constant_lanes
from vmap_conformance.judge.undefined import is_undefined
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.samples.mutations.dtypes import python_scalars

_VALUES = About.REFERENCE | About.DIFFERENCES


class Excuse(NamedTuple):
    code: str
    about: About
    covers: Callable[[Dispute], Tensor | bool]  # which entries; for an error, whether at all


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


def _follows_the_strided_loop(dispute: Dispute) -> Tensor | bool:
    references = dispute.references
    if not dispute.case.layouts:
        return False
    if dispute.about is About.REFERENCE:
        return dispute.equals(references.strided)
    needs_strides = Trait.NEEDS_STRIDES in dispute.sample.op.traits
    return needs_strides and references.strided.error is not None and not references.plain.error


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


def _overflows_in_its_own_lane(dispute: Dispute) -> Tensor | bool:
    special = dispute.case.special
    if special is None:
        return False

    def in_own_lane(batch: Tensor) -> Tensor:
        marks = torch.zeros(*batch.shape, *[2] * batch.is_complex())
        marks[special.lane] = 1
        return marks

    def is_lost(leaf: Tensor) -> Tensor:
        marks = ~widened(leaf).isfinite()
        return marks.any(-1, keepdim=True).expand_as(marks) if leaf.is_complex() else marks

    def marked(mark: Callable[[Tensor], Tensor], tree: Any) -> Tensor:
        return entries(tree_map(mark, tree)) == 1

    own, lost_in_loop = marked(in_own_lane, dispute.wanted), marked(is_lost, dispute.wanted)
    if not (isinstance(special.value, float) and 1e4 < abs(special.value) < torch.inf):
        return own & lost_in_loop & marked(is_lost, dispute.answer.value)
    # A rule may avoid an overflow at the largest float, which a kernel can also hide inside.
    want = dispute.estimate.value
    reach = min(abs(special.value), float(want[own].abs().nan_to_num(torch.inf).max()))
    if Trait.NEEDS_GENERIC_VALUES in dispute.sample.op.traits:
        reach = abs(special.value)  # a factorisation loses its small singular values to it
    is_drowned = gap(dispute.got, want) <= torch.finfo(dispute.trial.precision).eps * reach
    return own & (lost_in_loop | is_drowned)


def _lacks_a_derivative(dispute: Dispute) -> Tensor | bool:
    if dispute.about is not About.RAISING:
        return no_derivative.is_spread_nan(dispute)
    is_singular = isinstance(dispute.answer.error, LinAlgError)
    return is_singular and dispute.trial.order > 0 and not dispute.sample.has_finite_outputs


# Tried in this order, each on the entries that the earlier ones have left. The glossary gives the
# reason for each.
EXCUSES = (
    Excuse("needless-guard", About.RAISING, _is_needless_guard),
    Excuse("tensor-for-number", About.RAISING, _is_tensor_for_number),
    Excuse("same-write", About.RETURNING, _writes_the_same),
    Excuse("no-definite-shape", About.SHAPE, _has_no_definite_shape),
    Excuse("own-lane-overflow", About.REFERENCE, _overflows_in_its_own_lane),
    Excuse("no-derivative-here", _VALUES | About.RAISING, _lacks_a_derivative),
    Excuse("kink-inside", About.DIFFERENCES, no_derivative.is_at_a_kink_inside),
    Excuse("no-grad-in-forward-mode", _VALUES, no_derivative.is_under_no_grad),
    Excuse("undefined", _VALUES | About.RAISING, is_undefined),
    Excuse("depends-on-strides", About.REFERENCE | About.RAISING, _follows_the_strided_loop),
)

# One such entry spoils every sum that it is in, so the other entries deserve a closer look.
SPOILERS = frozenset(
    [
        *("not-smooth", "kink-inside", "ill-conditioned"),
        *("no-derivative-here", "all-nan", "no-finite-differences"),
    ]
)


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
