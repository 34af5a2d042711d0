"""Random branching programs give under batch_rules.vmap what they give in a loop."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad
from torch.testing import assert_close

import batch_rules

STEPS = {
    "sin": lambda x: x.sin(),
    "shift": lambda x: x.roll(1) - 0.3,
    "write": lambda x: x.mul_(-0.7),
    "write to a view": lambda x: x[:1].add_(0.4) * x,
    "item": lambda x: x * (x[0] * 2).round().item(),
    "slice": lambda x: x + x[: (x > 0).sum()].sum() / 4,
    "tolist": lambda x: x - sum((x > 0).tolist()) / 3,
    "mask": lambda x: x - x[x > 0].sum(),
}
CONDITIONS = {
    "sum": lambda x: x.sum() > 0.01,
    "any": lambda x: (x > 0.9).any(),
    "always": lambda x: x.isfinite().all(),
    "equal": lambda x: torch.equal(x > 0, x.flip(0) > 0),
}

conditions = st.sampled_from(list(CONDITIONS))
programs = st.recursive(
    st.sampled_from(list(STEPS)),
    lambda inner: st.one_of(
        st.tuples(st.just("then"), inner, inner),
        st.tuples(st.just("if"), conditions, inner, inner),
        st.tuples(st.just("while"), conditions, inner),
    ),
    max_leaves=6,
)


def interpret(program, x):
    match program:
        case ("then", first, second):
            return interpret(second, interpret(first, x))
        case ("if", condition, yes, no):
            return interpret(yes if CONDITIONS[condition](x) else no, x)
        case ("while", condition, body):
            for _ in range(3):
                if not CONDITIONS[condition](x):
                    break
                x = interpret(body, x)
            return x
    return STEPS[program](x)


@pytest.mark.filterwarnings("ignore:batch_rules.vmap")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    program=programs,
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=2),
    dim=st.sampled_from([0, -1]),
    chunk_size=st.sampled_from([None, None, 3]),
    is_differentiated=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_branching_program_equals_its_loop(
    program, shape, dim, chunk_size, is_differentiated, seed
):
    def fn(x):
        if is_differentiated:
            return grad(lambda x: (interpret(program, x + 0) + 1).sum().sin())(x)
        return interpret(program, x)

    def looped(x):
        lanes = [x.select(dim, i) for i in range(x.shape[dim])]
        return torch.stack([fn(lane) if lane.dim() == 1 else looped(lane) for lane in lanes], dim)

    mapped = fn
    for _ in shape:
        mapped = batch_rules.vmap(mapped, dim, dim, chunk_size=chunk_size)
    generator = torch.Generator().manual_seed(seed)
    size = (*shape, 3) if dim == 0 else (3, *shape)
    ours = torch.randn(size, dtype=torch.float64, generator=generator)
    theirs = ours.clone()
    assert_close(mapped(ours), looped(theirs))
    assert_close(ours, theirs)
