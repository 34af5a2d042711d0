"""`vmap_random`: vmap with `randomness` set to "error", "same" and "different"."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from vmap_conformance.checks import layout_choice as kinds
from vmap_conformance.checks.case import Case, Check, Promise, Setting, Trial
from vmap_conformance.checks.layout import batch_sample
from vmap_conformance.checks.layout_choice import place, subsets
from vmap_conformance.checks.stack import around_op, vmap_step
from vmap_conformance.samples.pool import Pool
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.steps import Step

DRAWS = 500
# Two batches of DRAWS from one distribution are this far apart less than once in 10^8 times.
MAX_GAP = 0.21
_MAX_ELEMENTS = 2000


def cases(pool: Pool) -> Iterator[Case]:
    random = [sample for sample in pool.runnable if sample.eager.draws]
    if not random:
        return
    # Calls such as dropout with p=0 must equal the loop in every mode.
    deterministic = [sample for sample in pool.runnable if not sample.eager.draws]
    samples = pool.select(random, 5) + pool.select(deterministic, 5)
    if pool.op.inplace:
        in_place = [s.variant("in place", pool.op.inplace) for s in samples]
        samples += [sample for sample in in_place if not sample.eager.fails]
    for index, sample in enumerate(samples):
        choices = subsets(sample)[:3] + ([] if sample.eager.mutated else [()])
        for subset, mode in product(choices, ("error", "same", "different")):
            layout = place(sample, subset, kinds.last if index % 2 else kinds.first)
            if mode == "different" and sample.eager.draws:
                if sample.size + sum(map(torch.numel, sample.eager.outputs)) > _MAX_ELEMENTS:
                    continue
                layout = replace(layout, size=DRAWS)
            yield Case(sample, (layout,), randomness=mode)


def build(case: Case, setting: Setting) -> Trial:
    (layout,) = case.layouts
    inputs = batch_sample(case.sample, [layout])
    inner = [Step.shared(forms.ignoring_last)]
    inputs.append(torch.zeros(layout.size, device=case.sample.op.device))
    layers = [vmap_step(setting, layout, case.randomness, more_dims=[0]), *inner]
    promise = Promise.EQUALS
    if case.sample.eager.draws and case.randomness == "different":
        layers, promise = [*around_op(case), *layers], Promise.DISTRIBUTION
    elif case.sample.eager.draws and case.randomness == "error":
        promise = Promise.REFUSES
    else:
        layers += around_op(case)
    return Trial(case, layers, inputs, promise)


RANDOM = Check(cases, build, "not-random")
