"""What cannot be asked of the one lane that holds special data."""

from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.judge.compare import differing, entries, widened
from vmap_conformance.judge.dispute import Dispute
from vmap_conformance.judge.ruling import tolerance_of
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import identical, is_inexact

_MARGIN = 3  # in lengths of the tensor


def is_overflow_in_its_own_lane(dispute: Dispute) -> Tensor | bool:
    special = dispute.case.special
    if special is None:
        return False
    own, overflows = _own_lane(dispute), _overflows(dispute.wanted)
    is_as_in_double = _equals_the_loop_in_double(dispute)
    if not 1e4 < abs(special.value) < torch.inf:
        return own & (overflows & _overflows(dispute.answer.value) | is_as_in_double)
    # Where the largest finite value reaches the result, the rest of its lane is lost in rounding.
    reach = min(abs(special.value), float(dispute.want[own].abs().nan_to_num(torch.inf).max()))
    if Trait.NEEDS_GENERIC_VALUES in dispute.sample.op.traits:
        reach = abs(special.value)  # a factorisation loses its small singular values to it
    eps = torch.finfo(dispute.trial.precision).eps
    is_absorbed = (dispute.gap <= eps * reach) & isinstance(special.value, float)
    return own & (overflows | is_absorbed | is_as_in_double)


def _overflows(tree: Any) -> Tensor:
    """Which entries are not finite, or are part of a complex number that is not."""

    def mark(leaf: Tensor) -> Tensor:
        marks = ~widened(leaf).isfinite()
        return marks.any(-1, keepdim=True).expand_as(marks) if leaf.is_complex() else marks

    return entries(tree_map(mark, tree)) == 1


def _equals_the_loop_in_double(dispute: Dispute) -> Tensor | bool:
    """A narrow kernel may overflow in a variance, or skip the padding that a NaN weight meets."""
    references = dispute.references
    if not references.has_narrow_inputs:
        return False
    wide = references.in_other_precision.entries_like(dispute.got)
    return wide is not None and ~differing(dispute.got, wide, tolerance_of(dispute.trial))


def _own_lane(dispute: Dispute) -> Tensor:
    def mark(batch: Tensor) -> Tensor:
        assert dispute.case.special
        marks = torch.zeros(*batch.shape, *[2] * batch.is_complex())
        marks[dispute.case.special.lane] = 1
        return marks

    return entries(tree_map(mark, dispute.wanted)) == 1


def reads_out_of_bounds(dispute: Dispute) -> bool:
    """Whether the eager result changes with what lies around its inputs in memory."""
    special, sample = dispute.case.special, dispute.sample
    if special is None or is_inexact(sample.tensors[special.position]):
        return False
    (layout,) = dispute.case.layouts
    batches = zip(dispute.trial.inputs, layout.in_dims)
    lane = [x if dim is None else x[special.lane] for x, dim in batches]

    def surrounded_by(fill: int) -> tuple[Tensor, ...]:
        def embedded(x: Tensor) -> Tensor:
            memory = x.new_full((2 * _MARGIN + 1, *x.shape), fill)
            return memory[_MARGIN].copy_(x)

        return sample.try_eagerly(tuple(map(embedded, lane))).outputs

    try:
        return not sample.eager.draws and not all(map(identical, *map(surrounded_by, (0, 1))))
    except Exception:  # the loop has accepted this lane, so what lay around it made the difference
        return dispute.references.plain.error is None
