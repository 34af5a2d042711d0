"""The tangents of the gated linear unit, as in a Conformer's convolution block."""

import torch
from torch import Tensor

from batch_rules.registry import batches
from batch_rules.shapes import shifted

aten = torch.ops.aten


@batches("aten::glu_jvp")
def glu_jvp(glu: Tensor, x: Tensor, dx: Tensor, dim: int) -> Tensor:
    return aten.glu_jvp(glu, x, dx, shifted(dim, x))


@batches("aten::glu_backward_jvp")
def glu_backward_jvp(
    grad_x: Tensor, grad_glu: Tensor, x: Tensor, dgrad_glu: Tensor, dx: Tensor, dim: int
) -> Tensor:
    return aten.glu_backward_jvp(grad_x, grad_glu, x, dgrad_glu, dx, shifted(dim, x))
