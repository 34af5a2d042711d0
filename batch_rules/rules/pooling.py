"""Pooling and resizing, which treat every channel alike, so lanes can pass for channels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batch_rules.conditions import (
    has_lanes,
    shares_much,
    unless,
)
from batch_rules.registry import batches, precedes, wraps
from batch_rules.shapes import eager, fold, unfold


def _as_planes(batch: Tensor, rank: int) -> Tensor:
    """Shaped (1, planes, *space): the lanes' samples and channels, all as channels."""
    return batch.flatten(0, -rank - 1)[None].contiguous()


def _like(planes: Tensor, batch: Tensor, rank: int) -> Tensor:
    return planes.reshape(*batch.shape[:-rank], *planes.shape[-rank:])


@precedes(
    "aten::max_unpool2d",
    "aten::max_unpool3d",
    when=lambda x, indices, *_: (
        x.requires_grad and has_lanes(indices) and not indices.is_contiguous()
    ),
)
def with_dense_indices(
    stock: Callable[..., Tensor], x: Tensor, indices: Tensor, *rest: Any
) -> Tensor:
    """The backward formula takes a view of the indices, which a batch dim among theirs defeats."""
    return stock(x, indices.contiguous(), *rest)


def max_unpool(rank: int) -> None:
    name = f"aten::max_unpool{rank}d"
    op = eager(name)

    @batches(name, loops_when=shares_much)
    def rule(x: Tensor, indices: Tensor, output_size: list[int], *options: Any) -> Tensor:
        if not x.numel():  # no samples is allowed, but no channels is not
            return x.reshape(*x.shape[:-rank], *output_size)
        planes = op(_as_planes(x, rank), _as_planes(indices, rank), output_size, *options)
        return _like(planes, x, rank)


@wraps(
    "aten::max_pool1d",
    when=unless(lambda x, *_: x.is_floating_point() and x.stride(-1) <= x.stride(-2)),
)
def max_pool1d(stock: Callable[..., Tensor], x: Tensor, *options: Any) -> Tensor:
    """torch's rule takes integers, and keeps transposed strides, neither of which the op does."""
    return stock(x, *options).contiguous()


def fractional_max_pool(rank: int) -> None:
    name = f"aten::fractional_max_pool{rank}d"
    forward, backward = eager(name), eager(f"{name}_backward")

    @batches(name, loops_when=shares_much)
    def rule(
        x: Tensor, kernel_size: list[int], output_size: list[int], random_samples: Tensor
    ) -> tuple[Tensor, ...]:
        has_samples = x.dim() == rank + 3
        images = fold(x) if has_samples else x
        draws = fold(random_samples[:, : x.shape[1] if has_samples else 1])
        outputs = forward(images, kernel_size, output_size, draws.contiguous())
        return tuple(unfold(y, len(x)) if has_samples else y for y in outputs)

    @batches(f"{name}_backward", loops_when=shares_much)
    def backward_rule(grad: Tensor, self: Tensor, *rest: Any) -> Tensor:
        *sizes, indices = rest
        grad, x, indices = (b.flatten(0, -rank - 2).contiguous() for b in (grad, self, indices))
        return backward(grad, x, *sizes, indices).view(self.shape)


def upsample_nearest_exact(rank: int) -> None:
    name = f"aten::_upsample_nearest_exact{rank}d"
    forward, backward = eager(name), eager(f"{name}_backward")

    @batches(name)
    def rule(x: Tensor, *options: Any) -> Tensor:
        return unfold(forward(fold(x), *options), len(x))

    @batches(f"{name}_backward")
    def backward_rule(
        grad: Tensor, output_size: list[int], input_size: list[int], *scales: float | None
    ) -> Tensor:
        folded_size = [len(grad) * input_size[0], *input_size[1:]]
        return unfold(backward(fold(grad), output_size, folded_size, *scales), len(grad))


for _rank in (2, 3):
    max_unpool(_rank)
    fractional_max_pool(_rank)
for _rank in (1, 2, 3):
    upsample_nearest_exact(_rank)
