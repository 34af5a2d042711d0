"""The checks of vmap together with a derivative."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from vmap_conformance.batching import spread as kinds
from vmap_conformance.batching.layout import batch_sample
from vmap_conformance.batching.spread import place, spread
from vmap_conformance.checks import forms, steps
from vmap_conformance.checks.batched import precision_of
from vmap_conformance.checks.case import Case, Check, Setting, Step, Trial
from vmap_conformance.checks.derivatives import Vectors
from vmap_conformance.ops.pool import Pool
from vmap_conformance.ops.quirks import Trait

_TWISTS = (*kinds.SIZES[:3], kinds.reversed_in_memory)


def cases(pool: Pool) -> Iterator[Case]:
    own, made = pool.differentiable
    samples = own + made if pool.thorough else own[:20] + pool.some(made, 6)
    pairs = spread(samples, _TWISTS, per_sample=1, thorough=pool.thorough)
    for index, (sample, layout) in enumerate(pairs):
        one_alone = index % 4 == 3
        wrt = (sample.wrt[index // 4 % len(sample.wrt)],) if one_alone else sample.wrt
        yield Case(sample, (layout,), wrt)


def cases_with_vectors(pool: Pool) -> Iterator[Case]:
    """Lanes have their own tangents or cotangents. A few share one, or share all else."""
    for index, case in enumerate(cases(pool)):
        yield case
        if index % 5 == 0 and not case.sample.eager.mutated:
            yield replace(case, shared_vectors=True)
        if index % 10 == 1 and not case.sample.eager.mutated:
            yield replace(case, layouts=(place(case.sample, ()),))


def _vmap_over(case: Case, setting: Setting, layers: Sequence[Step], like: Sequence) -> Trial:
    """vmap over `layers`, whose last arguments are vectors shaped `like` these tensors."""
    (layout,) = case.layouts
    vectors = Vectors(case, setting.seed)
    lanes = () if case.shared_vectors else (layout.size,)
    inputs = batch_sample(case.sample, [layout])
    inputs += [vectors.draw((*lanes, *tensor.shape), tensor.dtype) for tensor in like]
    dims = [None if case.shared_vectors else 0] * len(like)
    level = steps.vmap(setting.api, layout, steps.randomness_for(case), dims)
    layers = [level, *layers, *steps.around_op(case)]
    return Trial(case, layers, inputs, precision_of(case), order=1, loop_key=case.as_a_loop_sees_it)


def build_vmap_grad(case: Case, setting: Setting) -> Trial:
    outputs = case.sample.eager.outputs
    total = Step.shared(forms.weighted_sum, count=len(outputs))
    return _vmap_over(case, setting, [steps.gradient(setting.api, case.wrt), total], outputs)


def build_vmap_jvp(case: Case, setting: Setting) -> Trial:
    layer = steps.jvp(setting.api, case.wrt, forms.forward_ad_jvp)
    trial = _vmap_over(case, setting, [layer], [case.sample.tensors[i] for i in case.wrt])
    return replace(trial, uses_forward_mode=True)


def build_grad_vmap(case: Case, setting: Setting) -> Trial:
    (layout,) = case.layouts
    vectors = Vectors(case, setting.seed)
    outputs = case.sample.eager.outputs
    inputs = batch_sample(case.sample, [layout])
    inputs += [vectors.draw((layout.size, *y.shape), y.dtype) for y in outputs]
    layers = [
        steps.gradient(setting.api, case.wrt),
        Step.shared(forms.weighted_sum, count=len(outputs)),
        steps.vmap(setting.api, layout, steps.randomness_for(case)),
        *steps.around_op(case),
    ]
    if Trait.ADDRESSES_STORAGE in case.sample.op.traits:
        layers.append(Step(None, partial(forms.with_own_cotangents)))
    return Trial(case, layers, inputs, precision_of(case), order=1)


VMAP_GRAD = Check(cases_with_vectors, build_vmap_grad)
VMAP_JVP = Check(cases_with_vectors, build_vmap_jvp)
GRAD_VMAP = Check(cases, build_grad_vmap)
