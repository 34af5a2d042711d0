"""One case for each function in batch_rules that replaces a fallback.

A case is the call on one lane, the same work on a whole batch as written by hand, and its inputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Case(NamedTuple):
    lane: Callable[..., Any]
    by_hand: Callable[..., Any]
    draw: Callable[[int], list[Tensor]]


def inputs(*specs: tuple) -> Callable[[int], list[Tensor]]:
    """A spec is a shape of floats, or a limit and a shape of integers below it."""

    def draw(spec: tuple, lanes: int) -> Tensor:
        if isinstance(spec[-1], tuple):
            return torch.randint(spec[0], (lanes, *spec[1]))
        return torch.rand(lanes, *spec)

    return lambda lanes: [draw(spec, lanes) for spec in specs]


def alike(fn: Callable[..., Any], *specs: tuple) -> Case:
    """An op that takes leading dims as they come."""
    return Case(fn, fn, inputs(*specs))


def folded(fn: Callable[..., Any], *specs: tuple) -> Case:
    """An op with a batch dim of its own."""
    return Case(fn, lambda *xs: fn(*(x.flatten(0, 1) for x in xs)), inputs(*specs))


def by_rows(loss: Callable[..., Tensor], *specs: tuple) -> Case:
    def by_hand(*xs: Tensor) -> Tensor:
        return loss(*(x.flatten(0, 1) for x in xs), reduction="none").view(len(xs[0]), -1).mean(1)

    return Case(loss, by_hand, inputs(*specs))


def starts(x: Tensor, size: int) -> Tensor:
    return torch.arange(len(x))[:, None] * size


def ctc(scores: Tensor, labels: Tensor) -> Tensor:
    lengths = [20] * len(scores), [5] * len(scores)
    return F.ctc_loss(scores.transpose(0, 1), labels + 1, *lengths, reduction="none")


def bag(indices: Tensor) -> Tensor:
    return F.embedding_bag(indices, TABLE)


def affine_grid(theta: Tensor) -> Tensor:
    return F.affine_grid(theta, (len(theta), 1, 16, 16), align_corners=False)


def fractional_pool(x: Tensor, draws: Tensor) -> Tensor:
    return F.fractional_max_pool2d(x, 2, output_size=8, _random_samples=draws)


def histogram_by_hand(x: Tensor) -> Tensor:
    places = (x * 16).long().clamp(0, 15)
    return x.new_zeros(len(x), 16).scatter_add(1, places, ((x >= 0) & (x <= 1)).float())


def masked_scatter(x: Tensor, source: Tensor) -> Tensor:
    return x.masked_scatter(x > 0.5, source)


def masked_scatter_by_hand(x: Tensor, source: Tensor) -> Tensor:
    mask = x > 0.5
    return torch.where(mask, source.gather(1, (mask.cumsum(1) - 1).clamp(min=0)), x)


def gru_cell(x: Tensor, state: Tensor) -> Tensor:
    return torch.gru_cell(x, state, GATES, GATES)


TABLE, GATES = torch.rand(1000, 32), torch.rand(96, 32)
BILINEAR = torch.rand(8, 16, 16)
VECTOR, MATRIX, IMAGES = (1024,), (32, 32), (2, 4, 16, 16)
CASES = {
    "attention": folded(F.scaled_dot_product_attention, *[(1, 4, 16, 16)] * 3),
    "affine_grid": folded(affine_grid, (2, 2, 3)),
    "bilinear": alike(lambda a, b: F.bilinear(a, b, BILINEAR), (4, 16), (4, 16)),
    "bincount": Case(
        partial(torch.bincount, minlength=16),
        lambda x: torch.bincount((x + starts(x, 16)).flatten(), minlength=16 * len(x)),
        inputs((16, VECTOR)),
    ),
    "ctc_loss": folded(ctc, (2, 20, 10), (9, (2, 5))),
    "embedding_bag": folded(bag, (1000, (4, 16))),
    "fractional_max_pool2d": folded(fractional_pool, IMAGES, (2, 4, 2)),
    "gru_cell": folded(gru_cell, (4, 32), (4, 32)),
    "histc": Case(lambda x: x.histc(16, 0, 1), histogram_by_hand, inputs(VECTOR)),
    "index_reduce": Case(
        lambda x, i, s: x.index_reduce(0, i, s, "amax"),
        lambda x, i, s: x.flatten(0, 1).index_reduce(
            0, (i + starts(i, 32)).flatten(), s.flatten(0, 1), "amax"
        ),
        inputs(MATRIX, (32, (32,)), MATRIX),
    ),
    "isclose": alike(torch.isclose, VECTOR, VECTOR),
    "kl_div (composite)": by_rows(partial(F.kl_div, reduction="sum"), MATRIX, MATRIX),
    "linalg.lu": alike(torch.linalg.lu, (16, 16)),
    "masked_fill": Case(
        lambda x, v: x.masked_fill(x > 0.5, v[0]),
        lambda x, v: torch.where(x > 0.5, v, x),
        inputs(VECTOR, (1,)),
    ),
    "masked_scatter": Case(masked_scatter, masked_scatter_by_hand, inputs(VECTOR, VECTOR)),
    "max_unpool2d": folded(
        partial(F.max_unpool2d, kernel_size=2), (2, 4, 8, 8), (256, (2, 4, 8, 8))
    ),
    "multi_margin_loss": by_rows(F.multi_margin_loss, MATRIX, (32, (32,))),
    "multilabel_margin_loss": by_rows(F.multilabel_margin_loss, (8, 16), (16, (8, 16))),
    "nearest-exact": folded(partial(F.interpolate, size=24, mode="nearest-exact"), IMAGES),
    "ormqr": alike(torch.ormqr, (16, 16), (16,), (16, 16)),
    "pdist": Case(
        torch.pdist,
        lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist").flatten(1)[
            :, torch.ones(16, 16).triu(1).flatten().bool()
        ],
        inputs((16, 16)),
    ),
    "put": Case(
        torch.put, lambda x, i, s: x.scatter(1, i, s), inputs(VECTOR, (1024, (64,)), (64,))
    ),
    "renorm": Case(
        lambda x: x.renorm(2, 0, 1), lambda x: x.flatten(0, 1).renorm(2, 0, 1), inputs(MATRIX)
    ),
    "soft_margin_loss": by_rows(F.soft_margin_loss, MATRIX, MATRIX),
    "special.log_ndtr (pointwise)": alike(torch.special.log_ndtr, VECTOR),
    "t_copy (view copy)": Case(torch.t_copy, lambda x: x.mT.contiguous(), inputs(MATRIX)),
    "take": Case(torch.take, lambda x, i: x.gather(1, i), inputs(VECTOR, (1024, VECTOR))),
    "tril_": alike(lambda x: x.clone().tril_(), MATRIX),
    "unfold_backward": Case(
        lambda g: aten.unfold_backward(g, [259], 0, 4, 1),
        lambda g: aten.unfold_backward(g, [len(g), 259], 1, 4, 1),
        inputs((256, 4)),
    ),
}
