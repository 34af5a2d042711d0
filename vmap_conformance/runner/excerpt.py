"""Narrows a large result to the entries that the judge needs to see.

The judge keeps many float64 copies of what it compares. So every entry is first compared here, a
piece at a time, and the judge gets those that are furthest off, with an even spread of the others.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import tree_leaves
from vmap_conformance.checks.case import Case, Promise, Trial
from vmap_conformance.judge.answer import Answer, ask_reference, ask_transform
from vmap_conformance.judge.compare import difference_in_form
from vmap_conformance.judge.references import References
from vmap_conformance.ops.tensors import has_arithmetic
from vmap_conformance.transforms.excerpts import excerpted
from vmap_conformance.transforms.steps import Step

_LARGE = 200_000  # elements of the example and its outputs
_PIECE = 1 << 18
_WORST_OF_A_PIECE = 16
_SPREAD = 256


def is_large(case: Case) -> bool:
    return case.sample.size + sum(map(torch.numel, case.sample.eager.outputs)) > _LARGE


def with_excerpt(trial: Trial) -> tuple[Trial, References]:
    """The trial is left whole if it is not its values that are in question."""
    case = trial.case
    if case.projected or case.special or trial.promise not in (Promise.EQUALS, Promise.MIRRORS):
        return trial, References(trial)
    got = ask_transform(trial)
    want = None if got.error else ask_reference(trial)
    if want is None or want.error or difference_in_form(got.value, want.value):
        return trial, References(trial)
    out_dim = case.layouts[0].out_dim if case.layouts and not trial.order else 0
    pairs = zip(tree_leaves(got.value), tree_leaves(want.value))
    step = Step.shared(excerpted, entries=[_telling(a, b, out_dim) for a, b in pairs])
    assert step.reference
    narrowed = replace(trial, steps=[step, *trial.steps], loop_key="known", is_jacobian=False)
    return narrowed, References(narrowed, {"known": Answer(step.reference(lambda: want.value)())})


def _telling(got: Tensor, want: Tensor, out_dim: int) -> Tensor | None:
    if want.numel() <= 4 * _SPREAD or not has_arithmetic(want.dtype):
        return None
    spread = torch.arange(_SPREAD, device=want.device) * (want.numel() - 1) // (_SPREAD - 1)
    indices = torch.cat([spread, *_furthest_off(got.detach(), want.detach())]).unique()
    return indices.reshape([-1 if dim == out_dim else 1 for dim in range(want.dim())])


def _furthest_off(got: Tensor, want: Tensor) -> Iterator[Tensor]:
    """By the gap itself, and by the gap relative to the entry, for a fault among small ones."""
    pieces = zip(got.flatten().split(_PIECE), want.flatten().split(_PIECE))
    for number, (a, b) in enumerate(pieces):
        if torch.equal(a, b):
            continue
        if a.is_floating_point() or a.is_complex():
            is_same = (a == b) | (a.isnan() & b.isnan())
            gap = (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
            scores = [gap, (gap / b.abs()).nan_to_num(0, 0, 0)]
        else:
            scores = [(a != b).float()]
        for score in scores:
            yield number * _PIECE + score.topk(min(_WORST_OF_A_PIECE, len(score))).indices
