"""Each transform, paired with its references."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

from vmap_conformance.batching.layout import Layout
from vmap_conformance.checks import forms
from vmap_conformance.checks.case import Case, Step
from vmap_conformance.checks.forms import Fn


def vmap(
    api: ModuleType, layout: Layout, randomness: str | None, more_dims: Sequence[int | None] = ()
) -> Step:
    options: dict[str, object] = {"in_dims": (*layout.in_dims, *more_dims)}
    if layout.out_dim:
        options["out_dims"] = layout.out_dim
    extras = {"chunk_size": layout.chunk_size, "randomness": randomness}
    real = partial(api.vmap, **options, **{k: v for k, v in extras.items() if v})
    return Step(real, partial(forms.loop, **options))  # type: ignore[arg-type]


def jacobian(transform: Fn | None, argnums: tuple[int, ...], **options: object) -> Step:
    """`grad`, `jacrev`, `jacfwd` or `hessian`; None for the second of a hessian's two layers."""
    return Step(
        transform and partial(transform, argnums=argnums, **options),
        partial(forms.autograd_jacobian, argnums=argnums),
        lambda step: partial(forms.numeric_jacobian, argnums=argnums, step=step),
    )


def gradient(api: ModuleType, argnums: tuple[int, ...]) -> Step:
    """`grad` by whole tensors, which are too large for finite differences."""
    return jacobian(api.grad, argnums)._replace(numeric=None)


def jvp(api: ModuleType, argnums: tuple[int, ...], reference: Fn) -> Step:
    form = partial(partial, forms.pushforward, argnums=argnums)
    return Step(
        form(jvp=api.jvp),
        form(jvp=reference),
        lambda step: form(jvp=partial(forms.numeric_jvp, step=step)),
    )


def around_op(case: Case) -> list[Step]:
    """The innermost steps: what makes a random op repeatable, and autocast."""
    device = case.sample.op.device.partition(":")[0]
    steps = [Step.shared(forms.seeded, device=device)] if case.sample.eager.draws else []
    if case.autocast:
        steps.append(Step.shared(forms.autocast, device=device))
    return steps


def randomness_for(case: Case) -> str | None:
    """A seeded op gives each turn of the loop the same numbers, as "same" does to each lane."""
    return "same" if case.sample.eager.draws else None
