"""Finds the inputs and outputs of a sample that autograd can differentiate."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from vmap_conformance._torch.autograd import passes_through_custom_op
from vmap_conformance._torch.pytree import deep_leaves
from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.sample import Sample, with_copies


def for_derivatives(sample: Sample) -> Sample | None:
    """The sample reduced to its differentiable outputs; None if it has none."""
    if sample.eager.fails:
        return None
    inexact = tuple(i for i, tensor in enumerate(sample.tensors) if is_inexact(tensor))
    wrt = tuple(i for i in inexact if i in sample.wrt) or inexact
    if not _tracked_outputs(sample, wrt, backward=True):
        # If one argument has no derivative, still test the others.
        wrt = tuple(i for i in wrt if _tracked_outputs(sample, (i,), backward=True)) or wrt
    outputs = _tracked_outputs(sample, wrt, backward=False)
    if not outputs:
        return None
    custom = passes_through_custom_op(outputs.values())
    reduced = replace(sample, wrt=wrt, kept_outputs=tuple(outputs), uses_custom_op=custom)
    return None if reduced.eager.fails else reduced


def _tracked_outputs(sample: Sample, wrt: tuple[int, ...], backward: bool) -> dict[int, Tensor]:
    """The outputs that require grad, by index. Empty if the call or its backward raises."""
    tensors = tuple(t.detach().requires_grad_(i in wrt) for i, t in enumerate(sample.tensors))
    if sample.derivation and not sample.reporter.announce_probe(f"{sample.label}, under autograd"):
        return {}
    with suppress(Exception), sample.uncompiled():
        leaves = deep_leaves(sample.call_plainly(*with_copies(tensors, sample.eager.mutated)))
        outputs = {i: o for i, o in enumerate(leaves) if isinstance(o, Tensor) and o.requires_grad}
        if backward:
            total = sum(output.to_dense().real.sum() for output in outputs.values())
            torch.autograd.grad(total, [tensors[i] for i in wrt], allow_unused=True)  # type: ignore[arg-type]
        return outputs
    return {}
