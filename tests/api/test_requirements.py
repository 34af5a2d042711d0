"""What makes a report `ok`."""

import pytest
import torch
from torch import nn

from tests.planted.functions import rand, right_cube
from vmap_conformance import assert_conforms, check


def branches(x):
    return x if (x > 0).all() else -x


def test_a_function_that_vmap_always_refuses_is_not_ok():
    report = check(branches, (rand(4),))
    assert [entry.check for entry in report.failures] == ["vmap"]
    assert "vmap refuses every layout" in repr(report)


def test_batching_only_the_state_is_no_vmap_of_the_input():
    class Gate(nn.Linear):
        def forward(self, x):
            return super().forward(branches(x))

    assert not check(Gate(4, 2).double(), (rand(4),), checks="vmap").ok


def test_a_refusal_of_some_layouts_fails_only_if_required():
    def pick(x, index):
        return x[int(index)]

    args = rand(3, 2), torch.tensor(1)
    assert check(pick, args, checks="vmap").ok
    assert check(pick, args, require="vmap", unbatched=["index"], checks="vmap").ok
    with pytest.raises(AssertionError, match="it is required, and the plain call is unsupported"):
        assert_conforms(pick, args, checks="vmap", require=["vmap"])


def test_refusals_alone_are_not_ok():
    assert not check(branches, (rand(4),), checks="vmap_grad").ok


def test_a_required_check_is_run_and_must_compare_something():
    report = check(torch.argmax, (rand(4),), checks="vmap", require=["grad"])
    assert (list(report), report["grad"].fails, report.ok) == (["vmap", "grad"], True, False)
    assert check(right_cube, (rand(4),), checks="vmap", require=["vmap_grad", "jvp_grad"]).ok


def test_only_the_plain_call_is_required():
    class Branching(nn.Linear):
        def forward(self, x):
            return x @ branches(self.weight).T

    report = check(Branching(4, 2).double(), (rand(4),), checks="vmap", require="vmap")
    assert (report["vmap"].status, report.ok) == ("unsupported", True)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_says_what_vmap_over_its_input_does(training):
    model = nn.BatchNorm1d(4).double().train(training)
    entry = check(model, (rand(3, 4),), checks="vmap", require="vmap")["vmap"]
    assert ("shared-running-stats" in entry.reason, entry.fails) == (training, training)
