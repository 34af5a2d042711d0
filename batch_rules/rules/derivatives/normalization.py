"""The norms, whose formulas take saved statistics for constants, and fail in half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.precision import in_float32, is_mixed, widened
from batch_rules.registry import precedes
from batch_rules.rules.derivatives.internals import is_in_plain_forward_mode
from batch_rules.rules.derivatives.orders import FORWARD, REVERSE, everywhere, modes
from batch_rules.rules.derivatives.surrogates import Stock, derivatives_of


def _is_beyond_fused_kernels(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """The derivative of their gradient is right in either mode, but nothing further is."""
    if weight is None and bias is not None and modes(bias)[:2] == [REVERSE, REVERSE]:
        return True  # without a weight, the gradient of the bias's gradient raises
    if internals.derivative_modes() in ([], [REVERSE]) and not is_in_plain_forward_mode():
        return False  # the quick way out, for every layer of a model under `vmap(grad)`
    taken = modes(x, weight, bias)
    return len(taken) > 2 or taken[1:] == [FORWARD]


def _is_well_scaled(statistics: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    """Whether float16 has room for the cube of 1 / std, and digits left after the mean is taken."""

    def in_each_group() -> Tensor:
        var, mean = statistics()
        return (var.clamp(1 / 16, 16) == var) & (mean * mean <= 4 * var)

    return everywhere(in_each_group)


def _over(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """`var_mean` is several times slower."""
    mean = x.mean(dims)
    return (x * x).mean(dims) - mean * mean, mean


def _needs_float32(
    statistics: Callable[[], tuple[Tensor, Tensor]],
    x: Tensor,
    *weights: Any,
    has_fused_backward: bool = True,
) -> bool:
    """Whether a formula that is written out, unlike the fused backward, fails in half precision.

    It cubes 1 / std, which can overflow float16, and takes its weights to have the input's dtype.
    """
    is_of_two_dtypes = is_mixed(x, *weights)
    if not (x.dtype is torch.float16 or is_of_two_dtypes):
        return False
    is_fused = has_fused_backward or x.dtype is not torch.float16
    fused = [[], [REVERSE]] if is_fused else [[]]
    if internals.derivative_modes() in fused and not is_in_plain_forward_mode():
        return False
    if modes(x, *weights) in fused:
        return False
    return is_of_two_dtypes or not (x.is_cpu and _is_well_scaled(statistics))


def _standardised(x: Tensor, over: list[int], eps: float) -> Tensor:
    centred = x - x.mean(over, keepdim=True)
    return centred * (centred.square().mean(over, keepdim=True) + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _is_layer_norm_wrong(x: Tensor, shape: list[int], weight: Any, bias: Any, *_: Any) -> bool:
    return _is_beyond_fused_kernels(x, weight, bias) or _needs_float32(
        lambda: _over(x, list(range(-len(shape), 0))), x, weight, bias
    )


@derivatives_of("aten::layer_norm", "aten::native_layer_norm", when=_is_layer_norm_wrong)
def layer_norm(
    _: Any, x: Tensor, normalized_shape: list[int], weight: Any, bias: Any, eps: float, *rest: Any
) -> Tensor:
    y = _standardised(x, list(range(-len(normalized_shape), 0)), eps)
    return _affine(y, weight, bias, normalized_shape)


def _declare_per_channel(name: str, across_samples: bool, switch: int | None, eps: int) -> None:
    """`switch` is the position of the flag that selects the input's own statistics."""

    def uses_own(args: Any) -> bool:
        return switch is None or args[switch]

    def dims_of(x: Tensor) -> list[int]:
        return [0] * across_samples + list(range(2, x.dim()))

    def is_needed(x: Tensor, *rest: Any) -> bool:
        if x.dim() < 2:
            return False
        if not uses_own((x, *rest)):
            mean, var = rest[2:4]
            are_given = mean is not None and var is not None
            return are_given and _needs_float32(lambda: (var, mean), x, *rest)
        return _is_beyond_fused_kernels(x, *rest[:2]) or _needs_float32(
            lambda: _over(x, dims_of(x)), x, *rest
        )

    @derivatives_of(name, when=is_needed)
    def surrogate(_: Any, *args: Any) -> Tensor:
        x, weight, bias = args[:3]
        shape = [x.shape[1]] + [1] * (x.dim() - 2)
        if uses_own(args):
            y = _standardised(x, dims_of(x), args[eps])
        else:
            mean, var = (running.detach().reshape(shape) for running in args[3:5])
            y = (x - mean) * (var + args[eps]).rsqrt()
        return _affine(y, weight, bias, shape)


_declare_per_channel("aten::instance_norm", across_samples=False, switch=5, eps=7)
_declare_per_channel("aten::batch_norm", across_samples=True, switch=5, eps=7)
_declare_per_channel("aten::native_batch_norm", across_samples=True, switch=5, eps=7)
_declare_per_channel("aten::_native_batch_norm_legit", across_samples=True, switch=5, eps=7)
_declare_per_channel(
    "aten::_native_batch_norm_legit.no_stats", across_samples=True, switch=3, eps=5
)
_declare_per_channel("aten::_batch_norm_with_update", across_samples=True, switch=None, eps=6)


def _takes_the_strided_kernel(grad: Tensor, x: Tensor, *_: Any) -> bool:
    def is_dense(order: Callable[[Tensor], Tensor]) -> bool:
        return order(x).is_contiguous() and order(grad).is_contiguous()

    if not (x.dtype is torch.float16 and x.is_cpu and x.dim() > 1):
        return False
    has_channels_last = x.dim() > 3 and is_dense(lambda y: y.movedim(1, -1))
    return not (has_channels_last or is_dense(lambda y: y))


@precedes("aten::native_batch_norm_backward", when=_takes_the_strided_kernel)
def batch_norm_backward(stock: Stock, grad: Tensor, input: Tensor, *rest: Any) -> Any:
    """vmap's rule leaves both strided, and the kernel for that case adds up in float16."""
    return stock(grad.contiguous(), input.contiguous(), *rest)


def _declare_group_norm(name: str, groups_at: int) -> None:
    """It has no fused backward under a transform, which always records a graph."""

    def is_needed(x: Tensor, *rest: Any) -> bool:
        def statistics() -> tuple[Tensor, Tensor]:
            return _over(x.unflatten(1, (rest[groups_at - 1], -1)), list(range(2, x.dim() + 1)))

        return _needs_float32(statistics, x, *rest, has_fused_backward=False)

    precedes(name, when=is_needed)(in_float32)


_declare_group_norm("aten::group_norm", groups_at=1)
_declare_group_norm("aten::native_group_norm", groups_at=6)


def _is_beyond_fused_weight_norm(v: Tensor, g: Tensor, dim: int) -> bool:
    is_batched = any(internals.peel(x)[1] for x in (v, g))
    # Under a transform its backward is written out, and squares a norm in the input's dtype.
    is_narrow = v.dtype is torch.float16 and bool(internals.modes_following(v, g))
    return is_batched or is_narrow or modes(v, g) not in ([], [REVERSE])


@precedes(
    "aten::_weight_norm",
    avoids=[f"aten::_weight_norm_interface{x}" for x in ("", "_backward")],
    when=_is_beyond_fused_weight_norm,
)
def weight_norm(stock: Stock, v: Tensor, g: Tensor, dim: int) -> Tensor:
    """The fused kernel has no batching rule, no forward mode, and a wrong second derivative."""
    wide, g = widened(v).contiguous(), g.contiguous()
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    squares = (wide * wide.conj()).real if v.is_complex() else wide.square()
    lengths = squares.sum(others, keepdim=dim != -1).sqrt() if others else wide.abs()
    is_fused = dim in (0, v.dim() - 1) and v.dtype is not torch.float16
    if is_fused and g.numel() == lengths.numel():  # that kernel reads `g` as a flat list
        g = g.reshape(lengths.shape)
    return (wide * (widened(g) / lengths)).to(torch.result_type(v, g))
