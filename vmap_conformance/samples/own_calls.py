"""The calls that a user's function makes of code whose derivative is not torch's."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance._torch.autograd import functions_behind
from vmap_conformance._torch.call_watch import watching_calls, watching_forward
from vmap_conformance._torch.hooks import outside_transforms
from vmap_conformance._torch.levels import Unwrapped, active_levels, unwrapped
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.ops.seeding import preserved_torch_rng
from vmap_conformance.samples.differentiable import for_derivatives
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.template import Template

_MAX_CALLS = 8


class OwnCall(NamedTuple):
    """Of an `autograd.Function`, of a custom op, or of `register_hook`."""

    function: Callable[..., Any]
    template: Template
    tensors: tuple[Tensor, ...]  # plain copies
    tracked: tuple[int, ...]  # those that require grad, whether they are inputs or captured

    @property
    def owner(self) -> Any:
        """The `autograd.Function`, or None."""
        owner = getattr(self.function, "__self__", None)
        return owner if isinstance(owner, type) else None

    def on(self, *tensors: Tensor) -> Any:
        args, kwargs = self.template.fill(tensors)
        return self.function(*args, **kwargs)


@lru_cache(maxsize=4)  # a sample's cases come in a row
def own_calls(sample: Sample) -> list[OwnCall]:
    """The first call of each function that autograd follows."""
    found: dict[Any, OwnCall] = {}

    def on_call(function: Any, args: Any, kwargs: Any, carry_on: Callable[[], Any]) -> Any:
        is_custom_op = getattr(function, "namespace", "aten") not in ("aten", "prims")
        if is_custom_op or getattr(function, "__name__", "") in ("apply", "register_hook"):
            template, tensors = Template.split(args, kwargs)
            operands = [unwrapped(x, active_levels()) for x in tensors]
            tracked = tuple(i for i, x in enumerate(operands) if x.is_tracked)
            if tracked and function not in found:
                with outside_transforms():
                    copies = tuple(map(_first_lane, operands))
                found[function] = OwnCall(function, template, copies, tracked)
        return carry_on()

    def run() -> Any:
        return sample(
            *(x.detach().requires_grad_(i in sample.wrt) for i, x in enumerate(sample.tensors))
        )

    # The calls up to an error still count, and the error itself shows in the checks.
    with suppress(Exception), sample.as_a_reference(), torch.enable_grad(), preserved_torch_rng():
        with watching_calls(on_call):
            output = run()
        # From torch 2.14, only the graph shows a call of `f` after `f = MyFunction.apply`.
        seen = {call.owner for call in found.values()}
        unseen = [each for each in functions_behind(tensors_in(output)) if each not in seen]
        for function in unseen[:_MAX_CALLS]:
            with watching_forward(function, on_call):
                run()
    return list(found.values())


def each_by_itself(sample: Sample, calls: list[OwnCall]) -> Iterator[Sample]:
    """That shows a gradient of a captured parameter, or one that the rest of the function hides."""
    op = replace(sample.op, state_argument=None, unbatched=frozenset())
    for call in calls[:_MAX_CALLS]:
        if call.owner and call.owner.__module__.startswith("torch."):
            continue  # a module's hook or a checkpoint, which makes no sense alone
        if call.function is not Tensor.register_hook:
            name = getattr(call.owner or call.function, "__name__", "")
            alone = Sample(
                op,
                f"{sample.key}/{name}",
                f"{sample.label}, {name} by itself",
                call.function,
                call.template,
                (call.tensors,),
                sample.reporter,
                wrt=call.tracked,
                derivation=Change.VARIANT,
            )
            yield from filter(None, [for_derivatives(alone)])


def _first_lane(operand: Unwrapped) -> Tensor:
    values = operand.values
    for level in sorted(operand.batch_dims):
        values = values.select(operand.batch_dims[level], 0)
    return values.detach().clone()
