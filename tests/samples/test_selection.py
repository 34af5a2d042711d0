"""Which samples, and which of their entries, a check gets to see."""

import torch

from tests.planted.functions import rand, tensor
from vmap_conformance.ops.op import Example
from vmap_conformance.ops.user import from_callable
from vmap_conformance.samples.effort import THOROUGH
from vmap_conformance.samples.focus import parts_of_inputs, smaller_outputs
from vmap_conformance.samples.mutations.table import Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.selection import most_varied


def pool_of(fn, *calls, **options):
    return Pool(from_callable("op", fn, lambda: [Example(call, {}) for call in calls]), **options)


def test_a_rare_option_is_chosen_over_more_of_the_same():
    calls = [(rand(2, n), 0) for n in range(3, 20)] + [(rand(2), -1)]
    chosen = most_varied(pool_of(torch.cumsum, *calls).own, 2)
    assert {sample.template.arguments[1] for sample in chosen} == {0, -1}


def test_another_path_through_the_op_is_chosen():
    calls = [(rand(n),) for n in range(2, 12)]
    chosen = most_varied(pool_of(lambda x: x.sin() if len(x) == 7 else x.cos(), *calls).own, 2)
    assert (7,) in [sample.tensors[0].shape for sample in chosen]


def test_a_thorough_pool_leaves_nothing_out():
    pool = pool_of(torch.sin, *[(rand(n),) for n in range(1, 6)], effort=THOROUGH)
    assert pool.select(pool.own, 2) == pool.own


def test_derived_samples_have_distinct_keys_and_run():
    pool = pool_of(torch.cumsum, (rand(2, 3), 1), (rand(4), 0))
    keys = [sample.key for sample in pool.own + pool.mutants(Tier.COMMON)]
    assert len(set(keys)) == len(keys) > 10
    assert not any(sample.eager.fails for sample in pool.mutants(Tier.COMMON))
    assert all(sample.eager.error for sample in pool.invalid)


def test_outputs_fall_into_bands_only_at_a_gap():
    (even,) = pool_of(torch.clone, (tensor(1.0, 20.0, 400.0, 0.0),)).own
    (split,) = pool_of(torch.clone, (tensor(1e6, 1.0, 2.0, 1e-6),)).own
    assert list(smaller_outputs(even)) == []
    bands = [focus.outputs[0].tolist() for focus in smaller_outputs(split)]
    assert bands == [[False, True, True, False], [False, False, False, True]]


def test_the_first_part_leaves_out_zeros_ties_and_nans():
    (sample,) = pool_of(torch.sin, (tensor(0.0, 0.3, 0.7, 0.7, torch.nan, 1.9),)).own
    first = next(parts_of_inputs(sample, [0]))
    assert first.inputs[0].tolist() == [False, True, False, False, False, True]
    assert torch.equal(first.outputs[0], first.inputs[0])


def test_a_rare_path_gets_its_own_identity_matrix():
    def norm(x, order):
        return torch.linalg.matrix_norm(x, order)

    calls = [(rand(3, 3), order) for order in (1, -1, torch.inf, "nuc")]
    identities = [s for s in pool_of(norm, *calls).mutants(Tier.COMMON) if "identity" in s.label]
    assert "nuc" in [sample.template.arguments[1] for sample in identities]


def test_ties_come_from_a_sample_that_has_room_for_them():
    calls = [(rand(2, 3, 4, 1), 3), (rand(5), 0)]
    first, *_ = (
        s for s in pool_of(torch.argmin, *calls).mutants(Tier.CORNER) if s.derivation == "ties"
    )
    assert first.tensors[0].shape == (5,)


def test_no_two_changes_of_form_give_the_same_call():
    pool = pool_of(torch.cumsum, (rand(1, 3), 1), (rand(3), 0))
    calls = [
        sample.call_text for sample in pool.mutants(Tier.COMMON) if sample.derivation != "values"
    ]
    assert len(set(calls)) == len(calls) > 5
