"""Holds a vmap call against a loop over its first lanes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.call_watch import watching_calls
from vmap_conformance._torch.hooks import VmapCall
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.api.auditing.repeating import Repeater, rough_tolerance
from vmap_conformance.errors import one_line
from vmap_conformance.judge.compare import Tolerance, difference, entries, widened
from vmap_conformance.judge.nearby import nearby
from vmap_conformance.ops.seeding import generator_from, rng_state
from vmap_conformance.ops.tensors import is_inexact, largest
from vmap_conformance.samples.precision import coarsest
from vmap_conformance.transforms.forms import lane

_LANES = 2
_NUDGE_IN_EPS = 4
_MARGIN = 32  # a few nudges show less than the whole of an error

Choice = int | Tensor  # one lane, or the weights of a mix of all


class Lane(NamedTuple):
    outputs: list[Tensor] | None = None  # None if the lane cannot be compared
    error: str = ""
    precision: torch.dtype = torch.float64  # the coarsest that it computes in, if that is known


def choices_for(call: VmapCall) -> Sequence[Choice]:
    """A Jacobian is linear in its lanes, so one random mix of them stands for all.

    The weights add up to 1, which keeps an auxiliary output as it is.
    """
    if not (call.is_linear and call.size > 1):
        return range(min(_LANES, call.size))
    weights = torch.randn(call.size, generator=generator_from("mix"), dtype=torch.float64)
    return [weights + (1 - weights.sum()) / call.size]


def recompute(call: VmapCall, choice: Choice) -> Lane:
    leaves = _arguments(call, choice)
    device = next(str(leaf.device) for leaf in leaves if isinstance(leaf, Tensor))
    before = rng_state(device)
    try:
        outputs = tensors_in(call.call_on(leaves))
    except Exception as error:
        return Lane(error=one_line(error))
    if not all(map(torch.equal, before, rng_state(device))):
        return Lane()  # vmap and a loop may draw differently
    return Lane([output.detach().cpu().clone() for output in outputs])


def disagreement(call: VmapCall, output: Any, choice: Choice, found: Lane) -> str | None:
    which = f"lane {choice}" if isinstance(choice, int) else "a random mix of the Jacobian's lanes"
    if found.error:
        return f"{which} raises {found.error}, but vmap returned"
    for number, got, want in _pairs(call, output, choice, found):
        limit = rough_tolerance([want, *call.leaves], found.precision) * max(
            largest(widened(want).double()), 1e-3
        )
        if differs := difference(got, want, Tolerance(0, limit)):
            return f"{which}, output {number}: {differs.text}"
    return None


def with_precision(call: VmapCall, choice: Choice, found: Lane) -> Lane:
    """Autocast, or a cast and a cast back, hides half precision behind float32 results."""
    dtypes = set[torch.dtype]()

    def on_call(function: Any, args: Any, kwargs: Any, carry_on: Callable[[], Any]) -> Any:
        output = carry_on()
        dtypes.update(y.dtype for y in tensors_in(output) if y.element_size() == 2)
        return output

    with watching_calls(on_call):
        recompute(call, choice)
    return found._replace(precision=coarsest(dtypes))


def is_ill_conditioned(call: VmapCall, output: Any, choice: Choice, found: Lane) -> bool:
    """Whether moving the lane by a few roundings moves its result about as far, as at a kink."""
    pairs = [(got, want) for _, got, want in _pairs(call, output, choice, found)]
    if not pairs or any(got.shape != want.shape or got.dtype != want.dtype for got, want in pairs):
        return False
    gap = (entries([got for got, _ in pairs]) - entries([want for _, want in pairs])).abs()
    leaves = _arguments(call, choice)
    tensors = tensors_in(leaves)
    size = _NUDGE_IN_EPS * torch.finfo(coarsest(x.dtype for x in tensors)).eps

    def on(values: Sequence[Tensor]) -> Any:
        pending = iter(values)
        return call.call_on([next(pending) if isinstance(x, Tensor) else x for x in leaves])

    run: Callable[[Sequence[Tensor]], Any] = Repeater(on)
    here = entries(tensors_in(run(tensors)))
    moves = (
        entries(tensors_in(run(xs))) - here for xs in nearby(tensors, lambda _, x: size * x, 4)
    )
    return float(gap.nan_to_num(0, torch.inf).max()) <= _MARGIN * max(map(largest, moves)) > 0


def _pairs(
    call: VmapCall, output: Any, choice: Choice, found: Lane
) -> Iterator[tuple[int, Tensor, Tensor]]:
    sides = zip(tensors_in(output), call.out_dims_of(output), found.outputs or ())
    for number, (batch, dim, want) in enumerate(sides):
        got = _chosen(batch.detach(), dim, choice).cpu()
        if isinstance(choice, Tensor) and got.shape == want.shape and is_inexact(got):
            got = got.where(want.isfinite(), want)  # a mix turns an infinity into NaN
        yield number, got, want


def _arguments(call: VmapCall, choice: Choice) -> list[Any]:
    return [_chosen(leaf, dim, choice) for leaf, dim in zip(call.leaves, call.in_dims)]


def _chosen(batch: Any, dim: int | None, choice: Choice) -> Any:
    if isinstance(choice, int):
        return lane(batch, dim, choice, copy=True)
    if dim is None or not is_inexact(batch):
        return lane(batch, dim, 0, copy=True)
    wide = batch.to(torch.promote_types(batch.dtype, torch.float32))
    return torch.tensordot(wide, choice.to(wide), ([dim], [0])).to(batch.dtype)
