"""Tells a gradient that is made up on purpose from one that is wrong."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.ops.tensors import in_double, is_inexact
from vmap_conformance.samples.own_calls import OwnCall
from vmap_conformance.samples.template import replaced

_NUDGE = 1e-9


def is_surrogate(call: OwnCall) -> bool:
    """Whether it is a step function or a gradient reversal, whose true slope nobody wants.

    The argument is also negated, so that a ReLU passes neither for a step nor for the identity.
    """
    position = call.tracked[0]

    def at(point: Tensor) -> list[Tensor]:
        with preserved_rng():
            output = call.on(*replaced(call.tensors, position, point.clone()))
        return [y for y in tensors_in(output) if is_inexact(y)]

    if call.owner is None:
        return False
    with suppress(Exception), torch.enable_grad():  # it need not take float64, or the other sign
        points = in_double(call.tensors[position]), -in_double(call.tensors[position])
        results = [at(x) for x in points]
        if not all(len(ys) == 1 and ys[0].equal(x) for x, ys in zip(points, results)):
            return all(_is_flat(at, x, ys) for x, ys in zip(points, results))
        x = points[0].clone().requires_grad_()
        return bool(torch.autograd.grad(at(x)[0].sum(), x)[0].signbit().all())
    return False


def _is_flat(at: Callable[[Tensor], list[Tensor]], x: Tensor, results: list[Tensor]) -> bool:
    """An entry that lies on a step changes on one side of it only. Zeros stay, for `sign`."""
    nudge = _NUDGE * x.abs() * torch.linspace(1, 2, x.numel()).to(x).view(x.shape)
    sides = zip(results, at(x + nudge), at(x - nudge))
    return bool(x.any()) and all(((y == up) | (y == down)).all() for y, up, down in sides)
