"""Tells, entry by entry, where a derivative does not exist or is stopped on purpose."""

from dataclasses import replace

import torch
from torch import Tensor

from vmap_conformance.checks.case import Promise
from vmap_conformance.judge.answer import ask_transform
from vmap_conformance.judge.compare import by_leaf, difference_in_form, differing, entries
from vmap_conformance.judge.differences import FiniteDifferences
from vmap_conformance.judge.dispute import About, Dispute
from vmap_conformance.judge.ruling import tolerance_of

_FAR_NEARER = 50
_RESOLVED = 1e-3


def is_spread_nan(dispute: Dispute) -> Tensor | bool:
    if not dispute.trial.order:
        return False
    got_none = ~dispute.got.isfinite()
    wants_none = ~dispute.want.isfinite() & (dispute.about is About.REFERENCE)
    has_finite_outputs = dispute.sample.has_finite_outputs
    if has_finite_outputs and dispute.trial.promise is not Promise.DERIVATIVE:
        return False
    if not (dispute.open & got_none).any():
        return wants_none
    plain = dispute.references.plain
    if dispute.case.focus and (plain.error or not entries(plain.value).isfinite().all()):
        return wants_none | got_none  # it may come from an entry outside the focus
    if not has_finite_outputs:
        return wants_none | (got_none & ~_stays_on_finite_outputs(dispute))
    differences = dispute.references.differences
    if differences is None and dispute.references.wants_differences:
        return wants_none | got_none  # the op raises beside its input, at the edge of its domain
    sources = differences.singular if differences else wants_none
    return wants_none | (got_none & _shares_a_line_with(sources, dispute))


def _stays_on_finite_outputs(dispute: Dispute) -> Tensor:
    """The NaNs that remain once each input entry behind a non-finite output is replaced.

    Only for an op whose output has the shape of an input is it clear which entries those are.
    """
    case, differences = dispute.case, dispute.references.differences
    unknown = torch.zeros_like(dispute.open)
    output, *others = case.sample.eager.outputs
    is_sound = output.isfinite()
    if case.projected or others or differences is None or not is_sound.any():
        return unknown
    mended = tuple(
        x.where(is_sound, x[is_sound][0]) if x.shape == output.shape else x
        for x in case.sample.tensors
    )
    inputs = [*mended, *dispute.trial.inputs[len(mended) :]]
    values = ask_transform(dispute.trial, inputs).entries_like(dispute.got)
    if values is None or not case.sample.try_eagerly(mended).outputs[0].isfinite().all():
        return unknown
    there = FiniteDifferences(replace(dispute.trial, inputs=inputs))
    if there.answer.error or there.singular.any():
        return unknown
    return ~values.isfinite() & differences.values.isfinite()


def _shares_a_line_with(sources: Tensor, dispute: Dispute) -> Tensor:
    """`0 * inf` carries a NaN along its row and column of a Jacobian, and no further."""
    if dispute.case.projected:
        return sources.any().expand_as(sources)
    if (lines := dispute.trial.jacobian_lines) is None:
        return sources  # a gradient or a tangent, whose entries stand alone
    row, column = lines
    return torch.isin(row, row[sources]) | torch.isin(column, column[sources])


def is_stopped_gradient(dispute: Dispute) -> Tensor | bool:
    references = dispute.references
    if not references.may_stop_gradients:
        return False
    held = references.differences_as_reverse_mode
    if held is None:
        return True
    return ~held.agree_with(dispute.want) & held.values.isfinite() & ~held.contradict(dispute.got)


def is_under_no_grad(dispute: Dispute) -> Tensor | bool:
    references, trial = dispute.references, dispute.trial
    if not (references.may_stop_gradients and trial.uses_forward_mode):
        return False
    reverse, forward = (
        references.differences_as_reverse_mode,
        references.differences_as_forward_mode,
    )
    if reverse is None or forward is None:
        return False
    affected = ~reverse.agree_with(forward.values) & forward.values.isfinite()
    # Where modes are mixed, no_grad stops one derivative and not the next: neither estimate fits.
    return affected if "reverse" in trial.modes else affected & ~forward.contradict(dispute.got)


def is_autograd_wrong(dispute: Dispute) -> Tensor | bool:
    references = dispute.references
    if dispute.trial.promise is Promise.EQUALS and dispute.trial.uses_forward_mode:
        return _sides_with_reverse_mode(dispute)
    if references.differences is None:
        return False
    differences = references.differences_as_reverse_mode
    if differences is None:
        return False
    sides_with_transform = differences.agree_with(dispute.got) & ~differences.agree_with(
        dispute.want
    )
    # Too rough to convict either side, an estimate may still lie far nearer to one of them.
    gaps = [(side - differences.values).abs() for side in (dispute.got, dispute.want)]
    sides_with_transform |= (_FAR_NEARER * gaps[0] < gaps[1]) & gaps[1].isfinite()
    is_wrong = differences.contradict(dispute.want)
    if dispute.case.projected:  # each entry of an output is made of the same wrong formula
        leaves = by_leaf(is_wrong, dispute.wanted)
        # So may another output be, unless it is off by less than differences can judge instead.
        is_wrong = is_wrong.any() & (dispute.gap > _RESOLVED * dispute.want.abs())
        is_wrong |= torch.cat([leaf.any().expand_as(leaf) for leaf in leaves])
    return sides_with_transform | is_wrong


def _sides_with_reverse_mode(dispute: Dispute) -> Tensor | bool:
    """A rule may mend a forward formula, which the loop still has wrong."""
    other = dispute.references.by_reverse_mode
    if other.error or difference_in_form(dispute.answer.value, other.value):
        return False
    gaps = [(side - entries(other.value)).abs() for side in (dispute.got, dispute.want)]
    is_equal = ~differing(dispute.answer.value, other.value, tolerance_of(dispute.trial))
    return is_equal | ((_FAR_NEARER * gaps[0] < gaps[1]) & gaps[1].isfinite())


def are_differences_unsure(dispute: Dispute) -> Tensor:
    assert dispute.references.differences
    return ~dispute.references.differences.contradict(dispute.got)
