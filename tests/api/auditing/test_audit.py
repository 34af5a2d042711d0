import json
import random

import pytest
import torch

from tests.fixtures.small_ops import LeakyDouble
from vmap_conformance import audit

PROGRAM = """\
import sys, warnings, torch
from torch import vmap
from tests.fixtures.small_ops import LeakyDouble

warnings.simplefilter("ignore")
x = torch.arange(12.0).reshape(3, 4)
for _ in range(2):
    vmap(lambda lane: lane.histc(3))(x)
vmap(lambda lane: torch.ops.aten.take(lane, torch.tensor(0)))(x)
vmap(lambda lane: lane.index_fill(0, torch.tensor([0]), 1.0))(x)
vmap(LeakyDouble.apply)(x)
print("arguments", sys.argv[1:])
"""


def test_a_program(shell):
    (shell.folder / "program.py").write_text(PROGRAM)
    done = shell.cli("audit", "--verify", "program.py", "--verify", "-x")
    assert done.returncode == 1
    assert "arguments ['--verify', '-x']" in done.stdout
    assert "aten::histc at program.py:8, 2 times; batch_rules covers it" in done.stdout
    assert "aten::take at program.py:9, 1 time" in done.stdout
    assert "index_fill at program.py:10" in done.stdout
    assert "program.py:11: lanes 0, 1, 2 against a loop: 8 of 12 values differ" in done.stdout
    assert shell.cli("audit", "-m", "program").returncode == 0


def test_a_failing_program_keeps_its_status_and_gets_its_report(shell):
    (shell.folder / "fails.py").write_text("raise SystemExit(7)")
    done = shell.cli("audit", "fails.py")
    assert (done.returncode, "No fallbacks." in done.stdout) == (7, True)


WRONG = "import os, torch\nfrom tests.fixtures.small_ops import LeakyDouble\n"
WRONG += "torch.vmap(LeakyDouble.apply)(torch.rand(3, 4))\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise KeyboardInterrupt", 130), ("os._exit(0)", 1), ("os.abort()", 134)],
)
def test_findings_outlive_the_program(shell, ending, status):
    (shell.folder / "ends.py").write_text(WRONG + ending)
    done = shell.cli("audit", "--verify", "ends.py")
    assert (done.returncode, "ends.py:3: lanes" in done.stdout) == (status, True)


def test_a_verifier_that_dies_is_no_agreement(shell):
    program = "import os, torch\nPID = os.getpid()\n"
    program += "torch.vmap(lambda x: x if os.getpid() == PID else os._exit(0))(torch.rand(3))"
    (shell.folder / "forks.py").write_text(program)
    done = shell.cli("audit", "--verify", "forks.py")
    assert (done.returncode, "forks.py:3: the forked process" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    "worker",
    ["threading.Timer(1, work)", "multiprocessing.get_context('fork').Process(target=work)"],
)
def test_a_late_thread_or_a_forked_worker_is_audited(shell, worker):
    imports, call = WRONG.replace("os,", "threading, multiprocessing,").rsplit("\n", 2)[:2]
    (shell.folder / "late.py").write_text(f"{imports}\nwork = lambda: {call}\n{worker}.start()")
    done = shell.cli("audit", "--verify", "late.py")
    assert (done.returncode, "late.py:3: lanes" in done.stdout) == (1, True), done.stderr


def test_our_flag_after_the_script_is_refused(cli, tmp_path):
    (tmp_path / "train.py").write_text("")
    status, _, error = cli("audit", "train.py", "--verify")
    assert (status, "Put it before train.py" in error) == (2, True)


def test_results_state_and_random_streams_are_as_without_it():
    def program():
        torch.manual_seed(0), random.seed(0)
        calls, x = [], torch.rand(3, 4)

        def step(lane):
            calls.append(1)
            return lane.mul_(random.random()) + len(calls)

        noisy = torch.vmap(lambda lane: lane + torch.rand(4), randomness="different")(x)
        return torch.vmap(step)(x), noisy, x, len(calls), torch.rand(1), random.random()

    with audit(verify=True) as findings:
        audited = program()
    torch.testing.assert_close(audited, program(), rtol=0, atol=0)
    assert (findings.vmap_calls, findings.verified, findings.disagreements) == (2, 1, {})
    assert ["not repeatable" in why for why in findings.unverified.values()] == [True]


def test_inner_vmaps_and_those_under_derivatives_are_verified():
    x = torch.rand(2, 3, 4)
    with audit(verify=True) as fine:
        torch.func.hessian(lambda x: torch.vmap(torch.sin, 1, 2)(x).sum())(x)
        torch.func.grad(lambda x: torch.vmap(torch.cos)(x).sum())(x)
    assert (fine.verified >= 2, fine.disagreements) == (True, {})
    with audit(verify=True) as nested:
        torch.vmap(lambda rows: torch.vmap(LeakyDouble.apply)(rows))(x)
    assert nested.disagreements


def test_coverage(shell):
    done = shell.cli("coverage", "--ops", "histc,nn.functional.linear", "--format", "json")
    found = json.loads(done.stdout)
    assert found["overloads"]["aten::histc"] == {"support": "fallback", "reached": True}
    assert found["overloads"]["aten::linear"] == {"support": "decomposition", "reached": True}
    assert found["overloads"]["aten::cummax"]["reached"] is False
    assert found["overloads"]["aten::add.out"]["support"] == "nothing"
    assert found["functions"]["torch.nn.functional"]["linear"] is True
    assert found["functions"]["torch.fft"]["fft"] is False
