"""Ops that torch defines in terms of others, but does not let vmap see through."""

from functools import partial
from typing import Any

from torch import Tensor

from batch_rules import internals
from batch_rules.calling import Convention
from batch_rules.registry import decomposes, overload

_NAMES = """
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    affine_grid_generator_backward
    bilinear chalf column_stack ctc_loss.Tensor diagflat fft_ihfft2 fft_ihfftn
    kl_div linalg_pinv.rcond_tensor linalg_tensorsolve lu_solve margin_ranking_loss
    multilabel_margin_loss nanquantile.scalar pdist quantile.scalar stft
    stft.center triplet_margin_loss
"""


def by_its_parts(name: str, **options: Any) -> None:
    op = overload(name)
    decomposes(name, **options)(partial(Convention(op).call, partial(internals.run_composite, op)))


def _has_valid_quantiles(x: Tensor, q: Tensor, *_: Any) -> bool:
    """The op checks their range only where they are a plain tensor."""
    return not internals.can_read_values() or internals.holds(lambda: (q >= 0) & (q <= 1))


for _name in _NAMES.split():
    by_its_parts(f"aten::{_name}")
for _name in ("aten::quantile", "aten::nanquantile"):
    by_its_parts(_name, when=_has_valid_quantiles)
