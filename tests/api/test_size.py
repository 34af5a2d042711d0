"""A large function gets fewer cases, and its faults are still found."""

import io
import sys

import pytest
import torch
from torch import nn

from tests.planted.functions import batched_as, rand, reverses_lanes
from vmap_conformance import check


def test_a_small_function_gets_every_case():
    report = check(nn.Linear(4, 4), (torch.rand(4),), checks="vmap", budget=0)
    assert report["vmap"].left_out == 0 and "budget" not in repr(report)


def test_the_plain_call_is_checked_whatever_the_budget_and_the_rest_is_counted():
    model, x = nn.Linear(600, 600), torch.rand(600)
    none, some = (check(model, (x,), checks="vmap_grad", budget=b) for b in (0, 0.1))
    assert none.ok and none["vmap_grad"].cases == 1 < some["vmap_grad"].cases
    assert f"left out {none['vmap_grad'].left_out} cases of vmap_grad" in repr(none)
    assert len({e.cases + e.left_out for e in (none["vmap_grad"], some["vmap_grad"])}) == 1


def test_one_wrong_entry_of_a_large_result_is_found():
    def rule(batch):
        batch = batch.clone()
        if batch[0].numel() > 100_000:
            batch[1, 77_777] *= 1.001
        return batch

    entry = check(batched_as(torch.clone, rule), (rand(300_000),), checks="vmap", budget=0)["vmap"]
    assert (entry.status, entry.reason) == ("wrong", "values")


def test_an_ensemble_is_checked_whatever_the_budget():
    class Mixing(nn.Linear):
        def forward(self, x):
            return x @ reverses_lanes(self.weight)

    assert check(Mixing(500, 500), (torch.rand(500),), checks="vmap", budget=0).failures


def test_a_negative_budget_is_an_error():
    with pytest.raises(ValueError, match="budget cannot be negative"):
        check(torch.sin, (rand(2),), budget=-1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(is_terminal, monkeypatch):
    stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    check(torch.sin, (rand(2),), checks="grad", isolate=False)
    assert ("sin: grad, case 1 of" in stderr.getvalue()) == is_terminal
