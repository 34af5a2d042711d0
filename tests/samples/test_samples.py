from fnmatch import filter as matching

import pytest
import torch

from vmap_conformance.ops.op import Example
from vmap_conformance.ops.quirks import QUIRKS
from vmap_conformance.ops.user import from_callable
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.samples.mutations.table import Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.template import Template


def lanes_of(fn, *args):
    (sample,) = Pool(from_callable("op", fn, lambda: [Example(args, {})])).own
    assert all(sample.varies)
    return [lane[0] for lane in sample.lanes]


def test_every_quirk_names_an_op_and_a_reason():
    store = Store(SHIPPED)  # since releases differ in their ops
    names = {key.op for target in store.targets() for key in store.read(target)}
    assert [p for quirk in QUIRKS for p in quirk.ops.split() if not matching(names, p)] == []
    assert all(quirk.why for quirk in QUIRKS)


def test_tensors_are_found_wherever_they_are():
    a, b, c = torch.zeros(1), torch.zeros(2), torch.zeros(3)
    template, tensors = Template.split((a, [b, 1], torch.Size([2])), {"weight": {"k": c}})
    assert [len(tensor) for tensor in tensors] == [1, 2, 3]
    args, kwargs = template.fill("xyz")
    assert (args, kwargs) == (["x", ["y", 1], (2,)], {"weight": {"k": "z"}})
    assert type(args[2]) is torch.Size


def test_derived_lanes_stay_positive_definite():
    matrix = torch.tensor([[1.0, 0.99], [0.99, 1.0]], dtype=torch.float64)
    for lane in lanes_of(torch.linalg.cholesky, matrix):
        assert torch.equal(lane, lane.T)
        assert torch.linalg.eigvalsh(lane).min() > 0


def test_derived_lanes_stay_distributions():
    for lane in lanes_of(torch.log, torch.tensor([[0.2, 0.8], [0.5, 0.5]])):
        torch.testing.assert_close(lane.sum(-1), torch.ones(2))


def test_derived_lanes_stay_indices_and_offsets():
    assert all(sorted(lane) == [0, 1, 4] for lane in lanes_of(torch.neg, torch.tensor([4, 0, 1])))
    for lane in lanes_of(torch.neg, torch.tensor([0, 2, 7])):
        assert lane[0] == 0 < lane[1] < lane[2] <= 7


def test_a_negative_dim_is_derived(evaluator_for):
    pool = evaluator_for("cumsum").pools[0]
    assert not any(sample.template.arguments[1] < 0 for sample in pool.own)
    assert any(sample.template.arguments[1] < 0 for sample in pool.mutants(Tier.COMMON))


def test_large_samples_are_counted_as_left_out(evaluator_for):
    assert evaluator_for("grid_sampler_3d").pools[0].left_out > 0


@pytest.mark.parametrize("check", ["vmap", "vmap_grad", "jacfwd"])
def test_a_result_does_not_depend_on_what_ran_before(evaluator_for, check):
    def outline(result):
        return result.verdict, result.cases, result.case, result.detail

    used = evaluator_for("index_fill")
    for other in ("hessian", "vmap_errors"):
        used.result(other)
    torch.manual_seed(123)
    assert outline(used.result(check)) == outline(evaluator_for("index_fill").result(check))


def test_the_seed_changes_the_data(evaluator_for):
    first, second = (evaluator_for("sin", seed=seed).pools[0].own[0] for seed in (0, 1))
    assert not torch.equal(first.tensors[0], second.tensors[0])
