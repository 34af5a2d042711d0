"""Tells a gradient that is made up on purpose from one that is wrong."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.call_watch import watching_calls, with_functions_in_sight
from vmap_conformance._torch.hooks import outside_transforms
from vmap_conformance._torch.levels import Unwrapped, active_levels, unwrapped
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.ops.tensors import in_double, is_inexact

_NUDGE = 1e-9


def has_a_surrogate_gradient(function: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    """Whether it calls an `autograd.Function` that is a step function or a gradient reversal.

    Nobody writes a `backward` for those to get their true slope.
    """
    found = []

    def on_call(called: Any, args: Any, kwargs: Any, carry_on: Callable[[], Any]) -> Any:
        owner = getattr(called, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            levels = active_levels()
            operands = [unwrapped(x, levels) if isinstance(x, Tensor) else x for x in args]
            tracked = [getattr(x, "is_tracked", False) for x in operands]
            if any(tracked):
                with outside_transforms():
                    plain = [_first_lane(x) if isinstance(x, Unwrapped) else x for x in operands]
                found.append((owner, plain, tracked.index(True)))
        return carry_on()

    def run() -> tuple[()]:
        with watching_calls(on_call):
            function(*(x.detach().requires_grad_().clone() for x in inputs))
        return ()

    with torch.enable_grad(), suppress(Exception):  # if it raises, so will the judge's calls
        with_functions_in_sight(run)
    return any(_hides_its_slope(*each) for each in found)


def _hides_its_slope(function: Any, args: list[Any], position: int) -> bool:
    """The argument is also negated, so that a ReLU passes neither for a step nor for identity."""

    def at(point: Tensor) -> list[Tensor]:
        with preserved_rng():
            return _inexact(function.apply(*args[:position], point.clone(), *args[position + 1 :]))

    with suppress(Exception), torch.enable_grad():  # it need not take float64, or the other sign
        points = in_double(args[position]), -in_double(args[position])
        results = [at(x) for x in points]
        if not all(len(ys) == 1 and ys[0].equal(x) for x, ys in zip(points, results)):
            return all(_is_flat(at, x, ys) for x, ys in zip(points, results))
        x = points[0].requires_grad_()
        return bool(torch.autograd.grad(at(x)[0].sum(), x)[0].signbit().all())
    return False


def _is_flat(at: Callable[[Tensor], list[Tensor]], x: Tensor, results: list[Tensor]) -> bool:
    """An entry that lies on a step changes on one side of it only. Zeros stay, for `sign`."""
    nudge = _NUDGE * x.abs() * torch.linspace(1, 2, x.numel()).to(x).view(x.shape)
    sides = zip(results, at(x + nudge), at(x - nudge))
    return bool(x.any()) and all(((y == up) | (y == down)).all() for y, up, down in sides)


def _first_lane(operand: Unwrapped) -> Tensor:
    values = operand.values
    for level in sorted(operand.batch_dims):
        values = values.select(operand.batch_dims[level], 0)
    return values.detach().clone()


def _inexact(tree: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if is_inexact(x)]
