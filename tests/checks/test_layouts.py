import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vmap_conformance.checks.layout import Layout, batch_sample
from vmap_conformance.checks.layout_choice import spread
from vmap_conformance.ops.op import Example
from vmap_conformance.ops.user import from_callable
from vmap_conformance.samples.pool import Pool


def sample_of(*shapes):
    def examples():
        return [Example(tuple(torch.rand(shape) for shape in shapes), {})]

    return Pool(from_callable("op", lambda *xs: xs[0] + 1, examples)).own[0]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 3), max_size=3), st.data())
def test_each_lane_of_a_batch_is_that_lane_of_the_sample(shape, data):
    sample = sample_of(shape)
    dims = st.integers(-len(shape) - 1, len(shape))
    memory = st.sampled_from(["dense", "gapped", "reversed"])
    layout = Layout((data.draw(dims),), data.draw(st.integers(1, 6)), memory=data.draw(memory))
    (batch,) = batch_sample(sample, [layout])
    lanes = batch.unbind(layout.in_dims[0])
    assert len(lanes) == layout.size
    assert all(torch.equal(got, want) for got, (want,) in zip(lanes, sample.lanes))


def test_nested_lanes_all_differ():
    (batch,) = batch_sample(sample_of([4]), [Layout((0,), 2), Layout((1,), 3)])
    assert batch.shape == (2, 4, 3)
    assert len(batch.movedim(2, 1).flatten(0, 1).unique(dim=0)) == 6


def test_an_op_with_one_sample_meets_every_kind_of_layout():
    layouts = [layout for _, layout in spread([sample_of([4, 5], [4, 5])])]
    dims = {layout.in_dims for layout in layouts}
    assert dims >= {(0, 0), (1, 1), (-1, -1), (0, 1), (0, None), (None, 0), (None, 1), (-1, None)}
    assert {layout.size for layout in layouts} == {1, 3, 4, 5}
    assert {layout.out_dim for layout in layouts} == {0, 1, 2}
    assert {layout.memory for layout in layouts} == {"dense", "gapped", "reversed"}
    assert {layout.chunk_size for layout in layouts} == {None, 2}


def test_every_sample_gets_a_layout():
    samples = [sample_of([n]) for n in range(1, 9)]
    assert {sample for sample, _ in spread(samples)} == set(samples)
