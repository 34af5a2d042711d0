"""Linear and convolutional layers, and the products that add a bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import fits, has_one_dtype, is_shared, unless
from batch_rules.registry import precedes, wraps

Stock = Callable[..., Tensor]


def _is_a_plain_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_plain = x.dim() > 0 and weight.dim() == 2 and weight.dtype is x.dtype
    return is_plain and (bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1]))


# Under a derivative, autograd takes the op apart with one lane's shapes, and so checks it.
@precedes(
    "aten::linear", when=lambda *_: internals.is_vmap_innermost(), skips_probe=_is_a_plain_layer
)
def linear(stock: Stock, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's decomposition accepts invalid calls, which the probe rejects.

    It would also pass through several more kernels written in Python, so a shared layer is applied
    to the whole batch instead.
    """
    level = internals.current_level()
    batch, dim = internals.unwrap(x, level)
    if dim == 0 and is_shared(weight) and is_shared(bias) and _is_a_plain_layer(x, weight, bias):
        return internals.wrap(stock(batch, weight, bias), 0, level)
    return stock(x, weight, bias)


def _is_permuted(x: Tensor) -> bool:
    """Whether a dim lies further apart in memory than one before it."""
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and stride]
    return strides != sorted(strides, reverse=True)


def product_with_bias(name: str, ranks: tuple[int, int], kept: slice) -> None:
    """`kept` are the dims of the left factor that the result has."""

    def is_ordinary(bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> bool:
        return (
            (left.dim(), right.dim()) == ranks
            and left.shape[:-2] == right.shape[:-2]
            and left.is_floating_point()
            and has_one_dtype(bias, left, right)
            and fits(bias, left.shape[kept] + right.shape[max(ranks[1] - 1, 1) :])
            and beta != 0
            and (bias.dim() < 2 or not _is_permuted(bias))
        )

    @wraps(name, when=unless(is_ordinary))
    def rule(stock: Stock, bias: Tensor, *rest: Any) -> Tensor:
        """torch's result has the strides of the bias, and its NaNs even if `beta` is 0."""
        left, right, beta, alpha = rest
        bias = bias.contiguous() if _is_permuted(bias) else bias
        if beta == 0:
            bias = bias.where(torch.zeros((), dtype=torch.bool, device=bias.device), 0)
        return stock(bias, left, right, beta, alpha)


product_with_bias("aten::addmv", (2, 1), slice(0, 1))
product_with_bias("aten::addmm", (2, 2), slice(0, 1))
product_with_bias("aten::addbmm", (3, 3), slice(1, 2))
product_with_bias("aten::baddbmm", (3, 3), slice(0, 2))


def _is_a_plain_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
    is_transposed, groups, shape = options[3], options[5], weight.shape
    if x.dim() != len(shape) or x.dtype is not weight.dtype or groups < 1 or shape[0] % groups:
        return False
    whole, grouped = shape[0], shape[1] * groups
    taken, given = (whole, grouped) if is_transposed else (grouped, whole)
    return x.shape[1] == taken and (
        bias is None or (bias.dtype is x.dtype and bias.shape == (given,))
    )


@wraps("aten::convolution", "aten::_convolution", when=unless(_is_a_plain_convolution))
def convolution(
    stock: Stock, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """The kernel for one sample takes a bias of any dtype, but those for a batch do not."""
    return stock(x, weight, None if bias is None else bias.to(x.dtype), *options)
