"""Holds a derivative against plain autograd and finite differences, along a random direction.

Each of the three gives one number, the slope `w · J v` for a random tangent `v` and cotangent `w`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.call_watch import watching_calls, with_functions_in_sight
from vmap_conformance._torch.hooks import DerivativeCall
from vmap_conformance._torch.levels import active_levels, unwrapped
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.api.auditing.repeating import Repeater, rough_tolerance
from vmap_conformance.api.auditing.surrogates import is_surrogate
from vmap_conformance.diagnose.location import frames_below, is_made_by_a_transform, name_of
from vmap_conformance.judge.compare import are_equal, widened
from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.ops.tensors import in_double, is_hermitian, is_inexact, largest
from vmap_conformance.transforms.widening import widened_throughout

Tensors = Sequence[Tensor]
Function = Callable[[Tensors], list[Tensor]]

_STEP = 1e-6
_BESIDE = 1e-3  # how far to go to leave a kink
_MARGIN = 20  # a few estimates show less than the whole of their error
_FOR_DIFFERENCES = 1e-5  # the least relative tolerance
_STOPPERS = ("detach", "detach_", "data", "item", "tolist", "numpy", "__float__", "tensor")


class Slope(NamedTuple):
    value: float
    size: float  # of the terms that add up to it

    def is_near(self, other: "Slope", rtol: float, doubt: float = 0.0) -> bool:
        return abs(self.value - other.value) <= rtol * max(self.size, other.size) + doubt


class Verification(NamedTuple):
    is_compared: bool = False
    disagreement: str | None = None


def verify(call: DerivativeCall, inner_calls: AbstractContextManager[Any]) -> Verification:
    """The first run of the function, which is a plain one, is made inside `inner_calls`."""
    point = _point_of(call)
    with inner_calls:
        plain = point.by_autograd
    if plain is not None and not torch.tensor(plain.value).isfinite():
        return Verification()  # there is no derivative to speak of
    rtol = rough_tolerance([*point.inputs, *point.outputs])
    agrees_with_autograd = plain is None or point.by_transform.is_near(plain, rtol)
    wide = point.in_double()
    with suppress(Exception):  # the function may raise beside its input, or in float64
        if agrees_with_autograd and point.by_transform.is_near(
            wide.difference(_STEP, -_STEP), max(rtol, _FOR_DIFFERENCES)
        ):
            return Verification(True)
    if not are_equal(point.function(point.inputs), point.function(point.inputs)):
        return Verification()  # it keeps a state, or it is NaN
    with suppress(Exception):
        return Verification(True, _settle(wide))
    is_wrong = not (agrees_with_autograd or point.is_forward)
    return Verification(plain is not None, point.describe(False) if is_wrong else None)


def run_transform(call: DerivativeCall) -> Slope:
    return _point_of(call).by_transform


def _point_of(call: DerivativeCall) -> "_Point":
    return _Point(Repeater(call.call_on), [x.detach() for x in call.leaves], call.kind == "jvp")


def _settle(point: "_Point") -> str | None:
    """In float64, where no digits are missing. What is left is a fault, a kink, or a `detach`."""
    got, plain = point.by_transform, point.by_autograd
    if point.differences_allow(got):
        if point.differences_allow(plain) and not point.is_forward and point.departs_from_autograd:
            return point.describe()  # at a kink too, both run the same backward formulas
        if point.is_smooth:
            return None
    elif point.departs_from_autograd and point.differences_allow(plain):
        return None if point.is_forward and point.stops_gradients else point.describe()
    # Either side may be right at a kink, even one that differences cannot see. So step beside it.
    beside = point.beside()
    if beside.differences_allow(beside.by_transform):
        return None
    if beside.stops_gradients:
        is_wrong = beside.departs_from_autograd and not beside.stops_reverse_mode_only
        return beside.describe(with_differences=False) if is_wrong else None
    return beside.describe()


class _Point:
    """The slopes at one input."""

    def __init__(self, function: Function, inputs: Tensors, is_forward: bool) -> None:
        self.function, self.inputs, self.is_forward = function, inputs, is_forward

    def in_double(self) -> "_Point":
        inputs = [in_double(x) for x in self.inputs]
        wide = _Point(widened_throughout(self.function), inputs, self.is_forward)
        vars(wide)["_tangents"] = [in_double(v) for v in self._tangents]
        vars(wide)["_cotangents"] = [in_double(w) for w in self._cotangents]
        return wide

    def beside(self) -> "_Point":
        moves = _directions(self.inputs, "beside")
        inputs = [x + _BESIDE * move for x, move in zip(self.inputs, moves)]
        return _Point(self.function, inputs, self.is_forward)

    @cached_property
    def outputs(self) -> Tensors:
        return self.function(self.inputs)

    @cached_property
    def _tangents(self) -> Tensors:
        return _directions(self.inputs, "tangent")

    @cached_property
    def _cotangents(self) -> Tensors:
        generator = generator_from("cotangent")
        return [_noise(y, generator) if y.dim() else torch.ones_like(y) for y in self.outputs]

    @cached_property
    def by_transform(self) -> Slope:
        def function(*inputs: Tensor) -> list[Tensor]:
            return self.function(inputs)

        if self.is_forward:
            inputs = tuple(x.contiguous() for x in self.inputs)
            return _dot(
                torch.func.jvp(function, inputs, tuple(self._tangents))[1], self._cotangents
            )
        pull = torch.func.vjp(function, *self.inputs)[1]
        return _dot(pull(list(self._cotangents)), self._tangents)

    @cached_property
    def by_autograd(self) -> Slope | None:
        """None if it raises, as for an op that has only a forward formula."""
        inputs = [x.detach().requires_grad_() for x in self.inputs]
        with suppress(Exception), torch.enable_grad():
            outputs = self.function(inputs)
            vars(self).setdefault("outputs", [y.detach() for y in outputs])
            pairs = [(y, w) for y, w in zip(outputs, self._cotangents) if y.requires_grad]
            if not pairs:
                return Slope(0.0, 0.0)
            ys, ws = zip(*pairs)
            gradients = torch.autograd.grad(ys, inputs, ws, True, materialize_grads=True)
            return _dot([gradient.to_dense() for gradient in gradients], self._tangents)
        return None

    def difference(self, ahead: float, behind: float) -> Slope:
        pairs = zip(self._along(ahead), self._along(behind))
        return _dot([(a - b) / (ahead - behind) for a, b in pairs], self._cotangents)

    def _along(self, distance: float) -> Tensors:
        moved = [x + distance * v for x, v in zip(self.inputs, self._tangents)]
        return [in_double(y).detach() if is_inexact(y) else y * 0.0 for y in self.function(moved)]

    @cached_property
    def _by_differences(self) -> tuple[Slope, float]:
        """With how far it may be off: one-sided ones show a kink, and a longer step a jump."""
        central = self.difference(_STEP, -_STEP)
        others = self.difference(_STEP, 0), self.difference(3 * _STEP, -3 * _STEP)
        rounding = (
            torch.finfo(torch.float64).eps * _dot(self.outputs, self._cotangents).size / _STEP
        )
        drifts = torch.tensor([rounding, *(other.value - central.value for other in others)])
        return central, _MARGIN * float(drifts.abs().nan_to_num(torch.inf, torch.inf).max())

    def differences_allow(self, slope: Slope | None) -> bool:
        central, doubt = self._by_differences
        if slope is None:
            return False
        return doubt == torch.inf or slope.is_near(central, _FOR_DIFFERENCES, doubt)

    @property
    def is_smooth(self) -> bool:
        central, doubt = self._by_differences
        return doubt <= 0.01 * central.size

    @property
    def departs_from_autograd(self) -> bool:
        plain, doubt = self.by_autograd, 1e-9 * _dot(self.outputs, self._cotangents).size
        return plain is not None and not self.by_transform.is_near(plain, _FOR_DIFFERENCES, doubt)

    @property
    def stops_gradients(self) -> bool:
        return bool(self._stops)

    @property
    def stops_reverse_mode_only(self) -> bool:
        return self.is_forward and "reverse" in self._stops

    @cached_property
    def _stops(self) -> set[str]:
        """The modes in which the function hides some of its slope on purpose."""
        stops = set()

        def on_call(function: Any, args: Any, kwargs: Any, carry_on: Callable[[], Any]) -> Any:
            name, levels = name_of(function).rpartition(".")[2], active_levels()
            if any(unwrapped(x, levels).is_tracked for x in tensors_in((args, kwargs))):
                is_stopper = name in _STOPPERS and not is_made_by_a_transform(frames_below())
                if is_stopper or is_surrogate(function, args):
                    stops.add("both")
                elif not torch.is_grad_enabled() or kwargs.get("padding_idx") is not None:
                    stops.add("reverse")
            return carry_on()

        def run(tracked: list[Tensor]) -> tuple[()]:
            with watching_calls(on_call):
                self.function(tracked)
            return ()

        with torch.enable_grad(), suppress(Exception):
            tracked = [x + torch.zeros_like(x, requires_grad=True) for x in self.inputs]
            with_functions_in_sight(lambda: run(tracked))
        return stops

    def describe(self, with_differences: bool = True) -> str:
        slopes = {"plain autograd": self.by_autograd}
        if with_differences:
            slopes["finite differences"] = self._by_differences[0]
        oracles = ", ".join(
            f"{slope.value:.8g} by {name}" for name, slope in slopes.items() if slope
        )
        got = self.by_transform.value
        return f"the derivative along a random direction is {got:.8g}, but {oracles}"


def _directions(inputs: Tensors, purpose: str) -> list[Tensor]:
    """No longer than each input is large, and symmetric where it is, as `cholesky` needs."""
    generator = generator_from(purpose)

    def direction(x: Tensor) -> Tensor:
        move = _noise(x, generator) * min(largest(x) or 1.0, 1.0)
        return (move + move.mH) / 2 if is_hermitian(x) else move

    return [direction(x) for x in inputs]


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    dtype = torch.complex64 if like.is_complex() else torch.float32
    return torch.randn(like.shape, generator=generator, dtype=dtype).to(like.detach())


def _dot(values: Tensors, weights: Tensors) -> Slope:
    terms = [widened(a).double() * widened(b) for a, b in zip(values, weights)]
    size = sum(float(each.nan_to_num(0, 0, 0).square().sum()) for each in terms) ** 0.5
    return Slope(sum(float(each.sum()) for each in terms), size)
