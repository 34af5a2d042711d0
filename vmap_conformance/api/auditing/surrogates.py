"""Tells a gradient that is made up on purpose from one that is wrong."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.hooks import outside_transforms
from vmap_conformance._torch.levels import Unwrapped, active_levels, unwrapped
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.ops.tensors import in_double, is_inexact

_NUDGE = 1e-9


def is_surrogate(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether it is an `autograd.Function` that is a step function or the identity.

    Nobody writes a `backward` for those to get their true slope: they are straight-through
    estimators, and layers that reverse, scale or clip a gradient. The argument is also negated,
    so that a ReLU does not pass for either.
    """
    owner = getattr(function, "__self__", None)
    if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function)):
        return False
    levels = active_levels()
    operands = [unwrapped(x, levels) if isinstance(x, Tensor) else x for x in args]
    tracked = [i for i, x in enumerate(operands) if isinstance(x, Unwrapped) and x.is_tracked]
    with suppress(Exception), outside_transforms(), torch.no_grad():
        plain = [_first_lane(x) if isinstance(x, Unwrapped) else x for x in operands]
        return _hides_its_slope(owner.forward, plain, tracked[0])
    return False


def _hides_its_slope(function: Callable[..., Any], args: list[Any], position: int) -> bool:
    def at(point: Tensor) -> list[Tensor]:
        with preserved_rng():
            return _inexact(function(*args[:position], point.clone(), *args[position + 1 :]))

    points = in_double(args[position]), -in_double(args[position])
    results = [at(x) for x in points]
    if all(len(ys) == 1 and ys[0].equal(x) for x, ys in zip(points, results)):
        return True
    return all(_is_flat(at, x, ys) for x, ys in zip(points, results))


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
