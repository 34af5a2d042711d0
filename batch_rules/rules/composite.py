"""Ops that torch defines in terms of others, but does not let vmap see through."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import has_lanes, is_large
from batch_rules.registry import decomposes, precedes
from batch_rules.shapes import in_its_parts

_NAMES = """
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    _weight_norm_differentiable_backward affine_grid_generator_backward
    bilinear chalf column_stack ctc_loss.Tensor diagflat fft_ihfft2 fft_ihfftn
    linalg_pinv.rcond_tensor linalg_tensorsolve lu_solve multilabel_margin_loss pdist
    stft stft.center
"""
# These hold temporaries of the size of their input, which a loop needs for one lane only.
_REDUCING = "kl_div margin_ranking_loss nanquantile.scalar quantile.scalar triplet_margin_loss"


def by_its_parts(name: str, **options: Any) -> None:
    decomposes(name, **options)(in_its_parts(name))


def _has_valid_quantiles(x: Tensor, q: Tensor, *_: Any) -> bool:
    """The op checks their range only where they are a plain tensor."""
    return not internals.can_read_values() or internals.holds(lambda: (q >= 0) & (q <= 1))


for _name in _NAMES.split():
    by_its_parts(f"aten::{_name}")
for _name in _REDUCING.split():
    by_its_parts(f"aten::{_name}", loops_when=is_large)
for _name in ("aten::quantile", "aten::nanquantile"):
    by_its_parts(_name, when=_has_valid_quantiles, loops_when=is_large)


def _has_a_short_window(
    x: Tensor, n_fft: int, hop_length: Any, win_length: Any, *rest: Any
) -> bool:
    """But not with `align_to_window`, under which the frames depend on its length."""
    return has_lanes(rest[0]) and win_length is not None and win_length < n_fft and not rest[-1]


@precedes("aten::stft", "aten::stft.center", when=_has_a_short_window)
def stft(
    stock: Callable[..., Tensor],
    x: Tensor,
    n_fft: int,
    hop_length: Any,
    win_length: int,
    window: Tensor,
    *rest: Any,
) -> Tensor:
    """torch pads the window by copying it into zeros, which have no lanes."""
    left = (n_fft - win_length) // 2
    return stock(
        x, n_fft, hop_length, n_fft, F.pad(window, (left, n_fft - win_length - left)), *rest
    )
