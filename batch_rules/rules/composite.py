"""Ops that torch defines in terms of others, but does not let vmap see through."""

from functools import partial

from batch_rules import internals
from batch_rules.calling import Convention
from batch_rules.registry import decomposes, overload

_NAMES = """
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    affine_grid_generator_backward
    bilinear chalf column_stack ctc_loss.Tensor diagflat fft_ihfft2 fft_ihfftn
    kl_div linalg_pinv.rcond_tensor linalg_tensorsolve lu_solve margin_ranking_loss
    multilabel_margin_loss nanquantile nanquantile.scalar pdist quantile quantile.scalar stft
    stft.center triplet_margin_loss
"""

for _name in (f"aten::{name}" for name in _NAMES.split()):
    _op = overload(_name)
    decomposes(_name)(partial(Convention(_op).call, partial(internals.run_composite, _op)))
