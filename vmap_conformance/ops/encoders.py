"""The eval-mode Transformer encoder as a function of its weights.

Repro scripts copy these functions as they stand: tracing them would switch the fused kernel off.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch


@cache
def encoder(layers: int, norm_first: bool) -> torch.nn.Module:
    """Without weights of its own. `layers` is 0 for a layer by itself."""
    layer = torch.nn.TransformerEncoderLayer(
        4, 2, 6, batch_first=True, norm_first=norm_first, device="meta"
    )
    nests = not norm_first  # it would refuse to, with a warning
    return (torch.nn.TransformerEncoder(layer, layers, None, nests) if layers else layer).eval()


def encoded(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    *,
    layers: int,
    norm_first: bool,
    mask: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
) -> torch.Tensor:
    module = encoder(layers, norm_first)
    state = dict(zip(module.state_dict(), weights))
    y = torch.func.functional_call(module, state, (x, mask, padding))
    # What stands at a padded position is left open, and differs between torch's two paths.
    return y if padding is None else y.masked_fill(padding[..., None], 0)
