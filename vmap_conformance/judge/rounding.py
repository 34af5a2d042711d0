"""Measures, entry by entry, how much of a difference is due to floating point."""

from itertools import islice

import torch
from torch import Tensor

from vmap_conformance.judge.answer import ask_transform
from vmap_conformance.judge.compare import (
    difference_in_form,
    differing,
    entries,
    is_exact,
    largest_in_leaf,
)
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.ruling import tolerance_of
from vmap_conformance.ops.tensors import is_inexact, largest

_NUDGES = 8  # nudges this small often round alike, and so leave a tie as it was
_RESIDUE_IN_EPS = 64
_SATURATED_IN_EPS = 256
_REPRODUCED = 1e-4  # how alike float32 and float64 give an entry in which nothing cancels


def is_ill_conditioned(dispute: Dispute) -> Tensor | bool:
    references = dispute.references
    if references.plain.error:
        return False
    if dispute.sample.derivation == "edges" and not dispute.trial.order:
        return False  # the very question is on which side of its edge a value falls
    if dispute.sample.derivation == "ties" and not dispute.trial.order:
        return _is_within_scatter(dispute) & ~is_exact(dispute.wanted)  # or which index wins
    if dispute.about is About.REFERENCE:
        return _is_within_scatter(dispute) & _may_take_either_side(dispute)
    # Nudges would also excuse a formula that is wrong only at an exact zero. Finite differences
    # see through that, so they yield only where the same formula is right in float64.
    in_double = dispute.got_in_other_precision if references.has_narrow_inputs else None
    if in_double is None or references.differences is None:
        return False
    return ~references.differences.contradict(in_double) & _is_within_scatter(dispute)


def _may_take_either_side(dispute: Dispute) -> Tensor | bool:
    """Exactly on an edge, a first derivative must be the one that plain autograd picks there.

    Its two modes may pick differently, so a tangent may follow either.
    """
    trial = dispute.trial
    if dispute.sample.derivation != "edges" or trial.order != 1 or dispute.case.layouts:
        return True
    if not trial.uses_forward_mode:
        return False
    forward = dispute.references.by_forward_mode
    if forward.error or difference_in_form(dispute.answer.value, forward.value):
        return False
    return ~differing(
        dispute.answer.value, forward.value, tolerance_of(trial), dispute.case.projected
    )


def _is_within_scatter(dispute: Dispute) -> Tensor:
    plain = entries(dispute.references.plain.value)
    scatter = torch.zeros_like(plain)
    excused = torch.zeros_like(dispute.open)
    for count, nudged in enumerate(dispute.references.nudged(), start=1):
        if nudged is not None:
            moved = (nudged - plain).abs().nan_to_num(0, 0, 0)
            moved[nudged.isfinite() != plain.isfinite()] = torch.inf
            scatter = torch.maximum(scatter, moved)
            excused = dispute.gap <= _margin(dispute) * scatter
        left = dispute.open & ~excused
        # In a tie of many, a nudge moves two entries. So go on while some move as far as is needed.
        if not left.any() or (count >= _NUDGES and largest(scatter) < dispute.gap[left].min() / 2):
            break
    return excused


def is_lost_to_rounding(dispute: Dispute) -> Tensor:
    """A side's own error is its distance from itself in another precision, or when nudged."""
    eps = torch.finfo(dispute.trial.precision).eps
    # An error seen in float32 shrinks with the precision.
    shrink = 1 if dispute.references.has_narrow_inputs else eps / torch.finfo(torch.float32).eps
    # More than half the digits is no rounding: that is a fault which only this dtype has.
    ceiling = eps**0.5 * torch.maximum(dispute.want.abs(), _size_of_intermediates(dispute))
    is_small = dispute.gap <= ceiling
    if not (dispute.open & is_small).any():
        return is_small
    lost = torch.zeros_like(dispute.gap)
    for here, there in _in_both_precisions(dispute):
        error = (here - there).abs().nan_to_num(0, 0, 0)
        lost = torch.maximum(lost, shrink * error)
        if shrink < 1:
            # Where float32 has no digit left, as in a saturated softmax, it shows too little.
            bound = _SATURATED_IN_EPS * eps * _size_of_intermediates(dispute)
            lost = torch.where(error > here.abs() / 2, torch.maximum(lost, bound), lost)
    for inputs in islice(dispute.references.nudged_inputs(), _NUDGES):
        if not (dispute.open & is_small & (dispute.gap > _margin(dispute) * lost)).any():
            break
        nudged = ask_transform(dispute.trial, inputs).entries_like(dispute.got)
        if nudged is not None:
            lost = torch.maximum(lost, (nudged - dispute.got).abs().nan_to_num(0, 0, 0))
    return is_small & (dispute.gap <= _margin(dispute) * lost)


def is_residue(dispute: Dispute) -> Tensor:
    """What is left of `1 - tanh(x)**2`, or of `sin(pi)`, where the other side has it exactly."""
    trial = dispute.trial
    limit = torch.finfo(trial.precision).eps * _RESIDUE_IN_EPS
    limit *= 8 ** max(0, trial.order - 1)  # each further derivative multiplies the terms
    is_tiny = dispute.gap <= min(limit, 0.02) * _size_of_intermediates(dispute)
    if not trial.keeps_outputs_apart:
        return is_tiny  # every entry is a sum over all outputs, and inherits their rounding
    is_noise = (dispute.got == 0) | (dispute.want == 0)
    if (dispute.open & is_tiny & ~is_noise).any():
        for here, there in _in_both_precisions(dispute):
            is_noise |= (here - there).abs() > _REPRODUCED * here.abs()
    return is_tiny & is_noise


def _in_both_precisions(dispute: Dispute) -> list[tuple[Tensor, Tensor]]:
    references = dispute.references
    pairs = [(dispute.got, dispute.got_in_other_precision)]
    if not references.plain.error:
        plain = entries(references.plain.value)
        pairs.append((plain, references.in_other_precision.entries_like(plain)))
    return [(here, there) for here, there in pairs if there is not None]


def _size_of_intermediates(dispute: Dispute) -> Tensor:
    """A guess at the numbers whose rounding an entry inherits.

    It is no larger than the outputs, so tiny ones get no allowance from ordinary inputs. And it is
    no larger than most inputs, so one huge entry or output gives none to the others.
    """
    inputs = _size_of_most([x for x in dispute.trial.inputs if is_inexact(x)])
    outputs = largest_in_leaf(dispute.wanted).clamp(min=dispute.references.size_behind_outputs)
    # A higher derivative is a projection, whose small outputs get a case of their own.
    return outputs.clamp(
        max=max(1.0, inputs, dispute.case.output_scale * (dispute.trial.order > 1))
    )


def _size_of_most(tensors: list[Tensor]) -> float:
    stride = 1 + sum(map(torch.numel, tensors)) // 100_000  # sorting millions takes seconds
    tensors = [tensor.flatten()[::stride] for tensor in tensors]
    sizes = entries(tensors).abs().nan_to_num(0, 0, 0) if tensors else torch.zeros(0)
    sizes = sizes[sizes > 0].sort().values
    return float(min(sizes[-1], 16 * sizes[len(sizes) // 4])) if len(sizes) else 0.0


def _margin(dispute: Dispute) -> int:
    """A few samples underestimate an error. Half precision has no digits to spare for that."""
    return 32 * 8 ** max(0, dispute.trial.order - 2) if dispute.trial.precision.itemsize > 2 else 3
