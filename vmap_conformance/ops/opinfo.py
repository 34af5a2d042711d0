"""Makes an op from one of torch's OpInfos."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch

from vmap_conformance._torch import opinfo_db
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.device import has_dtype
from vmap_conformance.ops.op import Example, Function, NotApplicable, Op
from vmap_conformance.ops.parameters import dim_positions, parameters_of
from vmap_conformance.ops.pinned import all_pins
from vmap_conformance.ops.quirks import traits_of
from vmap_conformance.ops.seeding import preserved_rng, seed_globally
from vmap_conformance.results.target import DEFAULT_DTYPE, DTYPES

_NEAREST_FIRST = ("float64", "complex128", *DTYPES, "float8_e4m3fn")
_TRIES_OF_A_DTYPE = 20  # samples
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def from_opinfo(info: Any, device: str, dtype_name: str) -> Op:
    dtype = _dtype_for(info, device, dtype_name)

    def draw(requires_grad: bool) -> Iterator[Example]:
        if requires_grad and not (info.supports_autograd and _is_inexact(dtype)):
            return
        for sample in _on(device, opinfo_db.draw_samples, info, device, dtype, requires_grad):
            yield _example(sample, sample.output_process_fn_grad if requires_grad else None)

    def draw_invalid() -> Iterator[Example]:
        return map(_example, _on(device, opinfo_db.draw_error_samples, info, device))

    variants = {"as a method": info.method_variant, "as an operator": info.operator_variant}
    for alias in info.aliases:
        variants[f"as {alias.name}"] = alias.op
        variants[f"as the method {alias.name}"] = alias.method_variant
    aten_names = [info.aten_name, info.name.replace(".", "_"), info.name.rpartition(".")[2]]
    parameters = parameters_of(info.op, filter(None, aten_names))
    return Op(
        name=info.full_name,
        fn=info.op,
        draw=draw,
        dtype=dtype,
        device=device,
        traits=traits_of(info.full_name),
        draw_invalid=draw_invalid,
        variants={name: fn for name, fn in variants.items() if callable(fn)},
        inplace=info.inplace_variant or _with_inplace_flag(info.op),
        gradcheck_wrapper=opinfo_db.gradcheck_wrapper(info),
        dim_arguments=dim_positions(parameters),
        parameters=parameters or (),
        backward_noise=0.0 if device == "cpu" else info.gradcheck_nondet_tol,
        pins=all_pins().get(info.full_name, ()),
    )


def _on(device: str, draw: Callable[..., Iterator[Any]], *args: Any) -> Iterable[Any]:
    """Draws in float32 if the device has no float64, which some OpInfos use regardless."""
    if has_dtype(device, torch.float64):
        return draw(*args)
    with _Narrower():
        return list(draw(*args))


class _Narrower(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def narrowed(value: Any) -> Any:
            return _NARROWER.get(value, value) if isinstance(value, torch.dtype) else value

        func = torch.Tensor.float if func is torch.Tensor.double else func
        return func(*map(narrowed, args), **{k: narrowed(v) for k, v in (kwargs or {}).items()})


def _with_inplace_flag(op: Function) -> Function | None:
    """Functions such as `F.relu` have no in-place variant, but take `inplace=True`."""
    has_flag = any(parameter.name == "inplace" for parameter in parameters_of(op) or ())
    return partial(op, inplace=True) if has_flag else None


def _example(sample: Any, well_defined: Function | None = None) -> Example:
    return Example((sample.input, *sample.args), sample.kwargs, well_defined)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _dtype_for(info: Any, device: str, name: str) -> torch.dtype:
    supported = info.supported_dtypes(torch.device(device).type)
    for candidate in _NEAREST_FIRST if name == DEFAULT_DTYPE else [name]:
        if (dtype := getattr(torch, candidate)) in supported and has_dtype(device, dtype):
            return dtype
    dtype = getattr(torch, name)
    if supported and has_dtype(device, dtype) and _runs_eagerly(info, device, dtype):
        return dtype
    raise NotApplicable("other-dtypes-only" if supported else "other-devices-only")


def _runs_eagerly(info: Any, device: str, dtype: torch.dtype) -> bool:
    """Whether the op takes data of a dtype that its OpInfo does not list, and all can be drawn."""

    def runs(example: Example) -> bool:
        args, kwargs, _ = example
        if any(x.dtype is dtype and x.numel() > 1 for x in tensors_in((args, kwargs))):
            with suppress(Exception):
                info.op(*args, **kwargs)
                return True
        return False

    with suppress(Exception), warnings.catch_warnings(action="ignore"), preserved_rng():
        seed_globally(device, 0, info.full_name)
        drawn = map(_example, _on(device, opinfo_db.draw_samples, info, device, dtype, False))
        if any(map(runs, islice(drawn, _TRIES_OF_A_DTYPE))):
            deque(drawn, maxlen=0)  # a later sample's range may hold no integer
            return True
    return False
