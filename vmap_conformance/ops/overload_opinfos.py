"""OpInfos for the overloads that have a batching rule which no other sample reaches."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vmap_conformance.ops.opinfo_builder import Make, SampleInput, Samples, extended, opinfo

aten = torch.ops.aten
_SHAPES = ((), (4,), (3, 4))
_INTEGERS = {"dtypes": (torch.int32, torch.int64)}
_NO_AUTOGRAD = {"supports_autograd": False}


def _unary(
    *args: Any, low: float = -1, high: float = 1, **kwargs: Any
) -> Callable[[Make], Samples]:
    """One tensor of each shape, and then these arguments."""
    return lambda make: (SampleInput(make(s, low=low, high=high), *args, **kwargs) for s in _SHAPES)


def _binary(low: float = -1, high: float = 1) -> Callable[[Make], Samples]:
    return lambda make: (
        SampleInput(*(make(s, low=low, high=high) for _ in range(2))) for s in _SHAPES
    )


def _fill(make: Make) -> Samples:
    return (SampleInput(make(shape), make(())) for shape in _SHAPES)


def _convolution(make: Make) -> Samples:
    for transposed, groups in [(False, 1), (False, 2), (True, 1)]:
        tensors = make((2, 4, 5)), make((4, 4 // groups, 2)), make((4,))
        yield SampleInput(
            *tensors, [2], [1], [1], transposed, [0], groups, False, False, True, True
        )


def _index_put(make: Make) -> Samples:
    for accumulate in (False, True):
        x = make((4, 3))
        yield SampleInput(x, [torch.randperm(4, device=x.device)[:2]], make((2, 3)), accumulate)


def _reshape_alias(make: Make) -> Samples:
    yield SampleInput(make((3, 4)), [2, 6], [6, 1])
    yield SampleInput(make((6,)), [3, 2], [2, 1])


def _view_as_integers(make: Make) -> Samples:
    for shape in _SHAPES:
        x = make(shape)
        yield SampleInput(x, torch.int64 if x.itemsize == 8 else torch.int32)


def _masks(make: Make) -> Samples:
    return (SampleInput(make(shape) > 0) for shape in _SHAPES)


def _masked_select_backward(make: Make) -> Samples:
    x = make((2, 3))
    yield SampleInput(make((4,)), x, torch.randperm(6, device=x.device).reshape(2, 3) < 4)


def _group_norm_backward(make: Make) -> Samples:
    tensors = make((2, 4, 3)), make((2, 4, 3)), make((2, 2)), make((2, 2), low=0.5), make((4,))
    yield SampleInput(*tensors, 2, 4, 3, 2, [True] * 3)


def _required_finite(x: Tensor) -> Tensor:
    """`_is_all_true` and `_is_any_true` answer for the whole batch, as a check of inputs needs."""
    if not aten._is_all_true(x.isfinite()):
        raise ValueError("not finite")
    return x.clone()


def _refusing_nan(x: Tensor) -> Tensor:
    if aten._is_any_true(x.isnan()):
        raise ValueError("NaN")
    return x.clone()


def _with_its_dtype_asserted(x: Tensor) -> Tensor:
    aten._assert_tensor_metadata(x, None, None, x.dtype)
    return x.clone()


def _binomial(make: Make) -> Samples:
    for shape in _SHAPES:
        yield SampleInput(make(shape, low=3, high=9).round(), make(shape, low=0.2, high=0.8))


def _random_integers(make: Make) -> Samples:
    return (SampleInput(make((3, 4)), *bounds) for bounds in [(), (7,), (2, 7)])


def _drawing(name: str, *calls: tuple[Any, ...], size: tuple[int, ...] = (3, 4)) -> list[Any]:
    """A function that takes no tensor, with and without `generator`, and then with `out`."""

    def samples(has_out: bool, make: Make) -> Samples:
        for args in calls:
            for generator in ({}, {"generator": None}):
                out = make(size)
                target = {"out": out} if has_out else {"dtype": out.dtype, "device": out.device}
                yield SampleInput(*args, **generator, **target)

    return [
        opinfo(
            name,
            getattr(torch, name),
            partial(samples, has_out),
            variant_test_name=variant,
            **_NO_AUTOGRAD,
        )
        for variant, has_out in [("extended", False), ("out", True)]
    ]


def _into_out(
    name: str, arguments: Callable[[Make], list[tuple[Any, ...]]], variant: str = "out", **like: Any
) -> Any:
    def samples(make: Make) -> Samples:
        return (SampleInput(*args, out=make((3, 4), **like)) for args in arguments(make))

    function = getattr(torch, name, None) or getattr(aten, name)
    return opinfo(name, function, samples, variant_test_name=variant, **_NO_AUTOGRAD)


def _chances(make: Make) -> Tensor:
    return make((3, 4), low=0.2, high=0.8)


def _raw(name: str, samples: Callable[[Make], Samples], **fields: Any) -> Any:
    return opinfo(f"torch.ops.aten.{name}", operator.attrgetter(name)(aten), samples, **fields)


OVERLOAD_OPINFOS = [
    opinfo(
        "__lshift__", operator.lshift, _binary(0, 9), inplace_variant=operator.ilshift, **_INTEGERS
    ),
    opinfo(
        "__rshift__", operator.rshift, _binary(0, 9), inplace_variant=operator.irshift, **_INTEGERS
    ),
    # From Python, a number reaches the Tensor overloads of these three.
    _raw("div.Scalar_mode", _unary(0.3, rounding_mode="floor")),
    _raw("floor_divide.Scalar", _unary(0.3), **_NO_AUTOGRAD),
    _raw("sub.Scalar", _unary(0.3, 2), inplace_variant=aten.sub_.Scalar),
    extended("fill", _fill, inplace_variant=Tensor.fill_),
    opinfo("view", Tensor.view, _view_as_integers, variant_test_name="dtype", **_NO_AUTOGRAD),
    opinfo("where", torch.where, _masks, variant_test_name="condition", **_NO_AUTOGRAD),
    opinfo("_convolution", torch._convolution, _convolution),
    _raw("_index_put_impl_", _index_put),
    _raw("_reshape_alias", _reshape_alias),
    opinfo("_is_all_true", _required_finite, _unary(), **_NO_AUTOGRAD),
    opinfo("_is_any_true", _refusing_nan, _unary(), **_NO_AUTOGRAD),
    # Under a transform, autograd uses other formulas in place of these five.
    _raw("silu_backward", _binary(), **_NO_AUTOGRAD),
    _raw("logit_backward", _binary(0.2, 0.8), **_NO_AUTOGRAD),
    _raw("trace_backward", lambda make: iter([SampleInput(make(()), [3, 3])]), **_NO_AUTOGRAD),
    _raw("masked_select_backward", _masked_select_backward, **_NO_AUTOGRAD),
    _raw("native_group_norm_backward", _group_norm_backward, **_NO_AUTOGRAD),
    _raw(
        "unique_dim_consecutive", lambda make: iter([SampleInput(make((3, 4)), 0)]), **_NO_AUTOGRAD
    ),
    opinfo("_assert_tensor_metadata", _with_its_dtype_asserted, _unary(), **_NO_AUTOGRAD),
    # Random ops.
    opinfo("poisson", torch.poisson, _unary(low=1, high=9), **_NO_AUTOGRAD),
    opinfo("binomial", torch.binomial, _binomial, **_NO_AUTOGRAD),
    opinfo("_standard_gamma", torch._standard_gamma, _unary(low=1, high=4), **_NO_AUTOGRAD),
    opinfo("_sample_dirichlet", torch._sample_dirichlet, _unary(low=1, high=4), **_NO_AUTOGRAD),
    opinfo("native_dropout", torch.native_dropout, _unary(0.5, True)),
    opinfo("random_", Tensor.random_, _random_integers, **_NO_AUTOGRAD),
    opinfo("bernoulli_", Tensor.bernoulli_, _binary(0.2, 0.8), **_NO_AUTOGRAD),
    _raw("rrelu_with_noise_", _binary(), **_NO_AUTOGRAD),
    extended("bernoulli", _unary(0.4), **_NO_AUTOGRAD),
    extended("rand_like", _unary(), **_NO_AUTOGRAD),  # torch's OpInfo of it calls randn_like
    *_drawing("rand", ((3, 4),)),
    *_drawing("randn", ((3, 4),)),
    *_drawing("randint", (7, (3, 4)), (2, 7, (3, 4))),
    *_drawing("randperm", (5,), size=(5,)),
    *_drawing("normal", (0.5, 2.0, (3, 4))),
    _into_out("bernoulli", lambda make: [(_chances(make),)]),
    _into_out("multinomial", lambda make: [(_chances(make), 4)], dtype=torch.int64),
    _into_out(
        "normal",
        lambda make: [(mean, _chances(make)) for mean in (0.5, make((3, 4)))],
        "tensor_out",
    ),
    _into_out("rrelu_with_noise", lambda make: [(make((3, 4)), make((3, 4)), 0.1, 0.3, True)]),
]
