"""`check`, `audit`, `explain` and `run`, as they draw on the findings and the index of names."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import jacrev

from tests.planted.functions import rand
from vmap_conformance import audit, check

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="faults of 2.13")


def test_check_names_the_finding_behind_a_fault():
    def spread(x, y):
        return torch.cdist(x.sin(), y).square()

    report = check(spread, (rand(2, 2), rand(3, 2)), checks=["jacrev"])
    (finding,) = report["jacrev"].findings
    assert "[cdist-backward]" in finding
    assert f"finding {finding}" in repr(report)


def test_check_blames_no_finding_for_an_error_of_another_kind():
    def reads_memory(x):
        return F.mse_loss(x, torch.as_tensor(x.detach().numpy()))

    assert check(reads_memory, (rand(3),), checks=["jvp_grad"])["jvp_grad"].findings == ()


def test_audit_tells_when_a_fault_happens_and_what_to_do():
    y = rand(3, 2)
    with audit() as found:
        jacrev(lambda x: torch.cdist(x, y))(rand(2, 2))
    assert "[cdist-backward]. When: Only the cotangent is batched" in repr(found)


def test_explain_takes_a_spelling_and_names_the_finding(cli):
    status, out, _ = cli("explain", "Tensor.Roll", "vmap")
    assert status == 0
    assert out.startswith("roll under vmap: wrong values")
    assert "  finding `roll` of a 0-d tensor rolls the lanes [roll-zero-dim]" in out


def test_run_takes_only_the_ops_that_reach_an_overload(shell):
    results = shell.results("--reaching", "aten::index_fill.int_Tensor", "--checks", "vmap_empty")
    # The backward of `trace` fills a diagonal.
    assert {op for op, _ in results} == {"index_fill", "torch.ops.aten.trace_backward"}
