"""`vmap_values`: a NaN, an extreme value or a bad index must affect only its own lane."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from vmap_conformance.checks.case import Case, Check, Promise, Setting, Trial
from vmap_conformance.checks.layout_choice import place, subsets
from vmap_conformance.checks.stack import Stack
from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.mutations.operands import arguments_of, inexact_of
from vmap_conformance.samples.mutations.table import Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Change
from vmap_conformance.samples.special import Special, special_values
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.steps import Step

_MIDDLE_LANE = 1  # of three, so that a leak shows in either direction


def cases(pool: Pool) -> Iterator[Case]:
    filled = [sample for sample in pool.own if any(tensor.numel() for tensor in sample.tensors)]
    options = [s for s in pool.mutants(Tier.CORNER) if s.derivation == Change.OPTIONS]
    for index, sample in enumerate(pool.select(filled, 8) + pool.select(options, 2)):
        everything = subsets(sample)[0]
        for position in arguments_of(sample)[:4]:
            values = list(special_values(sample, position))
            is_data = is_inexact(sample.tensors[position])
            if index and not pool.effort.exhaustive:
                # The first sample gets every value. The others get NaN, and some one more.
                turn = values[1:][index % 3 :][:1] * (index % 2)
                values = (values[:1] + turn if position < 2 else []) if is_data else values[:4]
            alone = tuple(sorted({position, *sample.eager.mutated}))
            for count, (entry, value) in enumerate(values):
                special = Special(position, _MIDDLE_LANE, entry, value)
                yield Case(sample, (place(sample, everything),), special=special)
                if pool.effort.exhaustive or (index == 0 and (count < 2 or not is_data)):
                    yield Case(sample, (place(sample, alone),), special=replace(special, lane=0))
        if inexact_of(sample)[:2] == [0, 1] and sample.tensors[0].shape == sample.tensors[1].shape:
            # Both operands at once, as in nan == nan and inf - inf.
            for entry, value in list(special_values(sample, 0))[: 1 if index else 2]:
                special = Special(0, _MIDDLE_LANE, entry, value, also_in=(1,))
                yield Case(sample, (place(sample, everything),), special=special)


def build(case: Case, setting: Setting) -> Trial:
    trial = Stack(("vmap",)).build(case, setting)
    if case.special is None:
        return trial
    valid = {i: trial.inputs[i] for i in (case.special.position, *case.special.also_in)}
    batches, lane = [batch.clone() for batch in valid.values()], case.special.lane
    for batch in batches:
        batch[lane] = case.special.put_into(batch[lane])
    valid_first = partial(forms.after_a_valid_call, valid=valid)
    return replace(
        trial,
        steps=[Step(valid_first, None), *trial.steps],
        inputs=forms.replaced(trial.inputs, list(valid), batches),
        promise=Promise.MIRRORS,
        loop_key=None,
    )


VALUES = Check(cases, build, "no-values-to-change")
