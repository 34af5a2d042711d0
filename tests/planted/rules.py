"""One rule per op. Each is correct unless `wrong` is set."""

import math

import torch
from torch._C._functorch import is_batchedtensor

from tests.planted.kit import Arg, planted, randomness

aten = torch.ops.aten
RANDOM = {"check": "vmap_random", "key": "FuncTorchVmapMode"}


def aligned(*args, promote=True):
    """The batches with their ranks and dtypes lined up as the lanes' would be."""
    rank = max(arg.rank for arg in args)
    lanes = [torch.empty((1,) * arg.rank, dtype=arg.data.dtype) for arg in args]
    batches = [arg.front[(slice(None), *[None] * (rank - arg.rank))] for arg in args]
    return [batch.to(torch.result_type(*lanes)) for batch in batches] if promote else batches


def lane_dim(dim, x):
    rank = max(x.rank, 1)
    if not -rank <= dim < rank:
        raise IndexError("Dimension out of range")
    return dim % rank + 1


def along(fn, x, dim):
    return fn(x.front, dim) if x.rank else fn(x.front[:, None], 1)[:, 0]


@planted("lane 0 leaks into every lane", "tanh")
def tanh(wrong, x):
    return (x.front[:1].expand_as(x.front) if wrong else x.front).tanh(), 0


@planted("lanes reversed", "sinh")
def sinh(wrong, x):
    return (x.front.flip(0) if wrong else x.front).sinh(), 0


@planted("lanes summed", "erf")
def erf(wrong, x):
    y = x.front.erf()
    return (y.cumsum(0) if wrong else y), 0


@planted("batch dim assumed to be 0", "asinh")
def asinh(wrong, x):
    return x.data.asinh(), 0 if wrong else x.dim


@planted("stale out_dim", "cosh")
def cosh(wrong, x):
    return x.front.cosh(), x.dim if wrong else 0


@planted("negative dim shifted", "cumsum")
def cumsum(wrong, x, dim, dtype=None):
    checked = lane_dim(dim, x)
    return along(lambda t, d: t.cumsum(d, dtype=dtype), x, dim + 1 if wrong else checked), 0


@planted("ranks misaligned", "atan2")
def atan2(wrong, x, y):
    return torch.atan2(*((x.front, y.front) if wrong else aligned(x, y))), 0


@planted("stray squeeze", "log1p")
def log1p(wrong, x):
    y = x.front.log1p()
    return (y.squeeze(tuple(range(1, y.dim()))) if wrong else y), 0


@planted("precision lost", "expm1")
def expm1(wrong, x):
    y = x.data.expm1()
    return (y.float().to(y.dtype) if wrong else y), x.dim


@planted("output detached", "atan", "grad_vmap")
def atan(wrong, x):
    return (x.data.detach() if wrong else x.data).atan(), x.dim


@planted("only the first tensor of a list is taken as batched", "block_diag")
def block_diag(wrong, tensors):
    if any(x.rank > 2 for x in tensors):
        raise RuntimeError("block_diag takes at most two dims")
    blocks = [x.front[(slice(None), *[None] * (2 - x.rank))] for x in tensors]
    if wrong:
        blocks[1:] = [block[:1].expand_as(block) for block in blocks[1:]]
    widths = [block.shape[-1] for block in blocks]
    pads = [(sum(widths[:i]), sum(widths[i + 1 :])) for i in range(len(blocks))]
    dtype = torch.block_diag(*(x.data.new_empty((1,) * x.rank) for x in tensors)).dtype
    return torch.cat([torch.constant_pad_nd(*pair) for pair in zip(blocks, pads)], 1).to(dtype), 0


@planted("keyword tensor taken from lane 0", "searchsorted", overload="searchsorted.Tensor")
def searchsorted(wrong, sequence, values, sorter=None, **options):
    order = sorter and (sorter.front[:1].expand_as(sorter.front) if wrong else sorter.front)
    if not isinstance(values, Arg):  # torch 2.14 sends the Scalar overload here too
        values = Arg(torch.tensor(values, dtype=torch.float64), None, sequence.size)
    wanted = values.front
    if sequence.rank == 1:
        wanted = wanted.reshape(values.size, math.prod(wanted.shape[1:]))
    found = torch.searchsorted(sequence.front, wanted, sorter=order, **options)
    return found.reshape(values.front.shape), 0


@planted("wrong only in backward", "sigmoid", "vmap_grad", "sigmoid_backward")
def sigmoid_backward(wrong, grad, output):
    grad, output = aligned(grad, output)
    return aten.sigmoid_backward(grad.roll(1, 0) if wrong else grad, output), 0


@planted("wrong only in the tangent", "nn.functional.softplus", "vmap_jvp", "softplus_backward")
def softplus_backward(wrong, tangent, x, *options):
    tangent, x = aligned(tangent, x)
    tangent = tangent[:1].expand_as(tangent) if wrong else tangent
    return aten.softplus_backward(tangent, x, *options), 0


@planted("wrong only in place: the input is not written", "floor", "vmap_inplace", "floor_")
def floor_(wrong, x):
    return (x.data.floor() if wrong else x.data.floor_()), x.dim


@planted("an unbatched self takes a batched operand", "hypot", "vmap_inplace", "hypot_")
def hypot_(wrong, x, y):
    if x.dim is None and not wrong:
        raise RuntimeError("cannot write a batch into one tensor")
    if x.dim is None:
        return x.data.hypot_(y.front[0]), None
    return x.front.hypot_(aligned(x, y)[1]), 0


@planted("wrong only when nested", "exp2", "vmap_nested")
def exp2(wrong, x):
    return (x.front.flip(0) if wrong and is_batchedtensor(x.data) else x.front).exp2(), 0


@planted("wrong only with no lanes", "trunc", "vmap_empty")
def trunc(wrong, x):
    return (x.data.new_empty(0) if wrong and x.size == 0 else x.front.trunc()), 0


@planted("wrong only with one lane", "ceil")
def ceil(wrong, x):
    y = x.front.ceil()
    return (y.squeeze(0) if wrong and y.dim() > 1 else y), 0


@planted("too high a rank accepted", "trace", "vmap_errors")
def trace(wrong, x):
    if x.rank != 2 and not wrong:
        raise RuntimeError("trace: expected a matrix")
    return x.front.diagonal(0, -2, -1).sum(-1), 0


@planted("a dim out of range accepted", "cumprod", "vmap_errors")
def cumprod(wrong, x, dim, dtype=None):
    dim = dim % max(x.rank, 1) + 1 if wrong else lane_dim(dim, x)
    return along(lambda t, d: t.cumprod(d, dtype=dtype), x, dim), 0


@planted("contiguity assumed", "asin")
def asin(wrong, x):
    data = x.data.as_strided(x.data.shape, x.data.contiguous().stride()) if wrong else x.data
    return data.asin(), x.dim


@planted("the batch dim is found by its size", "frac")
def frac(wrong, x):
    return x.data.frac(), x.data.shape.index(x.size) if wrong else x.dim


@planted("a batched 0-d operand promotes", "fmax", "vmap_dtypes")
def fmax(wrong, x, y):
    return torch.fmax(*aligned(x, y, promote=not wrong)), 0


@planted("a scalar argument dropped", "nn.functional.hardshrink", overload="hardshrink")
def hardshrink(wrong, x, lambd=0.5):
    return aten.hardshrink(x.data, 0.5 if wrong else lambd), x.dim


@planted("NaN at exact zeros", "sinc")
def sinc(wrong, x):
    angle = math.pi * x.data
    return (angle.sin() / angle if wrong else x.data.sinc()), x.dim


@planted("an unbatched operand taken as batched", "logaddexp")
def logaddexp(wrong, x, y):
    return torch.logaddexp(*aligned(x, y._replace(dim=y.dim or 0) if wrong else y)), 0


@planted("wrong dtype", "signbit")
def signbit(wrong, x):
    return x.data.signbit().to(torch.uint8 if wrong else torch.bool), x.dim


def drawn(draw, x, mode):
    if mode == "error":
        raise RuntimeError("vmap: called random operation while in randomness error mode")
    if mode == "same":
        return draw(x.data.new_empty(x.front.shape[1:])).expand(x.front.shape), 0
    return draw(x.front), 0


@planted("randomness shared", "rand_like", **RANDOM)
def rand_like(wrong, x, **options):
    mode = "same" if wrong and randomness() == "different" else randomness()
    return drawn(lambda t: aten.rand_like(t, **options), x, mode)


@planted("the wrong distribution", "randn_like", **RANDOM)
def randn_like(wrong, x, **options):
    scale = 1.5 if wrong and randomness() == "different" else 1
    return drawn(lambda t: scale * aten.randn_like(t, **options), x, randomness())


@planted('randomness="error" ignored', "randint_like", **RANDOM)
def randint_like(wrong, x, high, **options):
    mode = "different" if wrong and randomness() == "error" else randomness()
    return drawn(lambda t: aten.randint_like(t, high, **options), x, mode)
