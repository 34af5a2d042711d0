"""`check` names the first place where a shortfall arises, and what to do about it."""

import inspect
import os

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fixtures.small_ops import LeakyDouble
from tests.planted.functions import pointwise, rand, wrong_cube
from vmap_conformance import assert_conforms, check
from vmap_conformance.diagnose import blame as explanation
from vmap_conformance.runner import forked

X = rand(3, 4)
on_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="faults of 2.13")


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), step

    def forward(self, x):
        return self.step(self.linear(x).tanh()).sin()


IN_BLOCK = f"{__file__}:{inspect.getsourcelines(Block.forward)[1] + 1}"


def blamed(step, name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Tanh(), nn.Sequential(Block(step)), nn.Tanh()).double()
    report = check(model, (X,), checks=name)
    assert report[name].where in repr(report)
    assert all(remedy in repr(report) for remedy in report[name].remedies)
    return report[name]


def site_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_a_wrong_value_is_traced_to_its_call_which_is_the_repro():
    entry = blamed(LeakyDouble.apply, "vmap")
    assert entry.where == f"LeakyDouble.apply in 1.0 (Block) at {IN_BLOCK}"
    assert entry.remedies == ()
    assert "linear" not in entry.repro
    with pytest.raises(AssertionError, match="not close"):
        exec(entry.repro, {})


def test_a_wrong_backward_is_traced_to_its_forward_line():
    assert blamed(wrong_cube, "grad").where == f"Planted.apply in 1.0 (Block) at {IN_BLOCK}"


def test_a_fault_that_needs_its_context_is_found_in_it():
    minds_strides = pointwise(torch.clone, rule=lambda x: x + (x.stride(-1) == 4))

    def step(x):
        return minds_strides(x.T).T

    with pytest.raises(AssertionError, match=f"where   Planted.apply at {site_of(step, 1)}"):
        assert_conforms(lambda x: step(x.sin() * 2).cos(), (X,), checks="vmap")


@on_2_13
def test_a_fallback_in_the_backward_pass():
    def step(x):
        return x.unfold(1, 2, 2)

    entry = blamed(step, "vmap_grad")
    assert entry.where.startswith("the backward pass (UnfoldBackward0) of torch.Tensor.unfold")
    assert entry.where.endswith(site_of(step, 1))
    assert "batch_rules repairs it (tried)" in entry.remedies[0]
    with pytest.raises(UserWarning, match="unfold_backward"):
        exec(entry.repro, {})


@on_2_13
def test_a_later_release_is_named():
    def step(x):
        return torch.slogdet(x[:, :3] + 2 * torch.eye(3)).logabsdet

    entry = blamed(step, "jacfwd_jacfwd")
    assert entry.where == f"torch.slogdet in 1.0 (Block) at {site_of(step, 1)}"
    assert "batch_rules repairs it" in entry.remedies[0] and "has fixed it" in entry.remedies[1]


def test_the_place_of_one_check_does_not_hide_an_earlier_one_of_the_next():
    def fn(x):
        x = wrong_cube(x.sin())
        return LeakyDouble.apply(x.cos())

    report = check(fn, (X,), checks="vmap,grad")
    assert report["vmap"].where == f"LeakyDouble.apply at {site_of(fn, 2)}"
    assert report["grad"].where == f"Planted.apply at {site_of(fn, 1)}"


def test_a_branch():
    def step(x):
        return x if x.sum() > 0 else -x

    entry = blamed(step, "vmap")
    assert entry.where == f"torch.Tensor.__bool__ in 1.0 (Block) at {site_of(step, 1)}"
    assert "batch_rules.vmap follows this branch" in entry.remedies[0]


def test_a_branch_in_a_hook():
    def step(x):
        if x.requires_grad:
            x.register_hook(lambda slope: slope if slope.norm() > 1 else slope + 0)
        return x

    place = f"torch.Tensor.register_hook in 1.0 (Block) at {site_of(step, 2)}"
    assert blamed(step, "vmap_grad").where == f"the backward pass (a hook) of {place}"


def test_a_filled_tensor_is_not_called_a_branch():
    entry = blamed(lambda x: torch.zeros(3, 4, dtype=x.dtype).add_(x), "vmap")
    assert entry.remedies[0].startswith("batch_rules.vmap gives the right result (tried): call")


@on_2_13
@pytest.mark.parametrize(
    ("layer", "name", "place"),
    [
        (lambda: nn.LayerNorm(4), "jacfwd_jacfwd", "layer_norm in 1.0 (LayerNorm)"),
        (lambda: nn.GRU(4, 2), "vmap", "gru in 1.0 (GRU)"),
    ],
    ids=["wrong", "raises"],
)
def test_a_model_made_of_torchs_modules_alone(layer, name, place):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(layer())).double()
    assert place in check(model, (X[None],), checks=name)[name].where


class WithoutSetupContext(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


@pytest.mark.parametrize(
    ("step", "name", "place", "remedy"),
    [
        (nn.BatchNorm1d(4), "vmap", "batch_norm in 1.0.step (BatchNorm1d)", "track_running_stats"),
        (
            lambda x: WithoutSetupContext.apply(x),
            "grad",
            "WithoutSetupContext.apply in 1.0",
            "setup_context",
        ),
        (
            lambda x: checkpoint(torch.sin, x, use_reentrant=False),
            "grad",
            "checkpoint in 1.0",
            "call the function directly",
        ),
        (lambda x: x.clone().requires_grad_(), "grad", "requires_grad_ in 1.0", "torch.func.grad"),
    ],
    ids=["batch norm", "setup_context", "checkpoint", "requires_grad_"],
)
def test_known_remedies(step, name, place, remedy):
    entry = blamed(step, name)
    assert place in entry.where and remedy in entry.remedies[-1]


@pytest.mark.skipif(not forked.can_fork(), reason="blame runs in this process")
def test_the_verdict_outlives_a_blame_that_dies(monkeypatch):
    monkeypatch.setattr(explanation, "find_culprit", lambda *args: os._exit(1))
    entry = check(LeakyDouble.apply, (X,), checks="vmap")["vmap"]
    assert (entry.status, entry.fails, entry.where) == ("wrong", True, "")
    assert "values differ" in entry.explanation


def test_without_fork_the_process_is_left_as_it_was(monkeypatch):
    def state():
        modules = torch.overrides, torch.autograd.function, torch._functorch.vmap
        classes = torch.autograd.Function.__mro__
        return [dict(vars(each)) for each in (*modules, *classes)]

    monkeypatch.setattr(forked, "can_fork", lambda: False)
    before = state()
    assert "histc" in blamed(lambda x: x + x.histc(4), "vmap").where
    assert state() == before and torch._C._functorch._is_vmap_fallback_enabled()
