"""What cannot be asked of the one lane that holds special data."""

import torch
from torch import Tensor

from vmap_conformance.internals.pytree import tree_map
from vmap_conformance.judge.compare import entries
from vmap_conformance.judge.dispute import Dispute
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import identical, is_inexact

_MARGIN = 3  # in lengths of the tensor


def is_overflow_in_its_own_lane(dispute: Dispute) -> Tensor | bool:
    special = dispute.case.special
    if special is None:
        return False
    overflows = ~dispute.want.isfinite()
    if not 1e4 < abs(special.value) < torch.inf:
        return _own_lane(dispute) & overflows & ~dispute.got.isfinite()
    # Where the largest finite value reaches the result, the rest of its lane is lost in rounding.
    own = _own_lane(dispute)
    reach = min(abs(special.value), float(dispute.want[own].abs().nan_to_num(torch.inf).max()))
    if Trait.NEEDS_GENERIC_VALUES in dispute.sample.op.traits:
        reach = abs(special.value)  # a factorisation loses its small singular values to it
    eps = torch.finfo(dispute.trial.precision).eps
    is_absorbed = (dispute.gap <= eps * reach) & isinstance(special.value, float)
    return own & (overflows | is_absorbed)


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
