"""Rules that are wrong only on special data, on other strides, or on a derived sample."""

import math

import torch

from tests.planted.kit import planted, planted_before_autograd
from tests.planted.rules import aligned

aten = torch.ops.aten


@planted("NaN leaks out of its lane", "erfc", "vmap_values")
def erfc(wrong, x):
    y = x.front.erfc()
    return (y + 0 * x.front.sum(0) if wrong else y), 0


@planted("an index reaches into the next lane", "take", "vmap_values")
def take(wrong, x, index):
    if not wrong:
        lanes = [torch.take(*lane) for lane in zip(x.front, index.front)]
        return (torch.stack(lanes) if lanes else x.data.new_empty(index.front.shape)), 0
    starts = torch.arange(x.size).reshape(-1, *[1] * index.rank) * math.prod(x.front.shape[1:])
    return x.front.flatten()[index.front + starts], 0


@planted("a lane is taken to be contiguous", "cos", "vmap_strides")
def cos(wrong, x):
    y = x.front.cos()
    return (y.as_strided(y.shape, y.contiguous().stride()) if wrong and x.dim == 0 else y), 0


@planted("the result cannot be viewed", "tan", "vmap_strides")
def tan(wrong, x):
    y = x.front.tan()
    return (y.mT.contiguous().mT if wrong and x.rank > 1 else y), 0


@planted("a value on its bound falls outside", "nn.functional.threshold", overload="threshold")
def threshold(wrong, x, bound, value):
    y = aten.threshold(x.data, bound, value)
    return (x.data.where(x.data == bound, y) if wrong else y), x.dim


@planted("operands that coincide count as different", "ge", overload="ge.Tensor")
def ge(wrong, x, y):
    return (torch.gt if wrong else torch.ge)(*aligned(x, y)), 0


@planted_before_autograd("only the first call of a shape is checked", "gather", "vmap_values")
def gather(wrong, stock, x, dim, index, seen=set(), **options):  # noqa: B006
    if wrong and index.shape in seen and x.numel():
        index = index.clamp(0, (x.shape or [1])[dim] - 1)
    seen.add(index.shape)
    return stock(x, dim, index, **options)


@planted_before_autograd(
    "an infinity becomes NaN", "nn.functional.hardsigmoid", "vmap_values", "hardsigmoid"
)
def hardsigmoid(wrong, stock, x):
    return stock(x) + 0 * x if wrong else stock(x)


@planted_before_autograd("the largest value overflows", "sign", "vmap_values")
def sign(wrong, stock, x):
    return stock(x).where((x + x).isfinite() | x.isinf(), 0) if wrong else stock(x)


@planted_before_autograd(
    "channels-last is taken for contiguous",
    "nn.functional.avg_pool2d",
    "vmap_strides",
    "avg_pool2d",
)
def avg_pool2d(wrong, stock, x, *options):
    is_channels_last = x.dim() == 4 and x.stride(1) == 1 < x.shape[1]
    return stock(x.movedim(1, -1).reshape(x.shape) if wrong and is_channels_last else x, *options)


@planted_before_autograd("a stride of 0 is taken for a size of 1", "cummax", "vmap_strides")
def cummax(wrong, stock, x, dim):
    return stock(x[:1] if wrong and x.dim() and x.stride(0) == 0 else x, dim)


@planted_before_autograd("the last of a tie wins", "argmin")
def argmin(wrong, stock, x, dim=None, keepdim=False):
    if wrong and dim is not None and x.dim():
        return x.shape[dim] - 1 - stock(x.flip(dim), dim, keepdim)
    return stock(x, dim, keepdim)


@planted_before_autograd("operands far apart overflow", "logaddexp2")
def logaddexp2(wrong, stock, x, y):
    return stock(x, y).where((y - x).exp2().isfinite(), torch.inf) if wrong else stock(x, y)


@planted_before_autograd("complex is cast to real", "pow", "vmap_dtypes", "pow.Tensor_Tensor")
def power(wrong, stock, x, y):
    return stock(x, y.real if wrong and y.is_complex() and not x.is_complex() else y)


@planted_before_autograd("a mode that no sample gives is dropped", "stft", overload="pad")
def pad(wrong, stock, x, widths, mode="constant", *value):
    return stock(x, widths, "reflect" if wrong and mode == "circular" else mode, *value)


@planted_before_autograd("a flag that no sample gives is dropped", "lu_unpack")
def lu_unpack(wrong, stock, factors, pivots, unpack_data=True, unpack_pivots=True):
    if wrong:
        return stock(factors, pivots)
    P, L, U = stock(factors, pivots)
    empty = factors.new_empty(0)
    return P if unpack_pivots else empty, *((L, U) if unpack_data else (empty, empty))


@planted_before_autograd(
    "a bias without a weight is dropped", "nn.functional.layer_norm", overload="layer_norm"
)
def layer_norm(wrong, stock, x, shape, weight=None, bias=None, *options):
    return stock(x, shape, weight, None if wrong and weight is None else bias, *options)


@planted_before_autograd(
    "an output of size 1 loses its dims",
    "nn.functional.adaptive_max_pool2d",
    overload="adaptive_max_pool2d",
)
def adaptive_max_pool2d(wrong, stock, x, size):
    return tuple(y[..., 0, 0] if wrong and size == [1, 1] else y for y in stock(x, size))


@planted_before_autograd(
    "one sequence gets a batch dim", "nn.functional.ctc_loss", overload="ctc_loss.Tensor"
)
def ctc_loss(wrong, stock, scores, *rest):
    return stock(scores, *rest)[None] if wrong and scores.dim() == 2 else stock(scores, *rest)


@planted_before_autograd(
    "a Python int is cut to a bit", "bitwise_xor", overload="bitwise_xor.Scalar"
)
def bitwise_xor(wrong, stock, x, number):
    return stock(x, number & 1 if wrong else number)


@planted_before_autograd("a row of -inf gives zero", "logsumexp", "vmap_values")
def logsumexp(wrong, stock, x, *options):
    y = stock(x, *options)
    return y.masked_fill(y == -torch.inf, 0) if wrong else y


@planted_before_autograd("int64 is cut to 32 bits", "bitwise_not", "vmap_values")
def bitwise_not(wrong, stock, x):
    return stock(x.int().to(x.dtype) if wrong else x)


@planted_before_autograd("a half is rounded up", "round")
def rounded(wrong, stock, x):
    return (x + 0.5).floor() if wrong else stock(x)


@planted_before_autograd("the upper triangle is read", "cholesky_inverse")
def cholesky_inverse(wrong, stock, factor, upper=False):
    return stock(factor + factor.triu(1).mT if wrong and not upper else factor, upper)


@planted_before_autograd("an option shows only along a long dim", "quantile", overload="quantile")
def quantile(wrong, stock, *args, interpolation="linear"):
    is_mistaken = wrong and interpolation == "nearest"
    return stock(*args, interpolation="lower" if is_mistaken else interpolation)
