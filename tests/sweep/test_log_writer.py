"""What a sweep may write over, and what it may carry on from."""

import json

import pytest

from tests.fixtures.logs import write_log
from vmap_conformance.results import run_log
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Result, Status
from vmap_conformance.results.run_header import Plan

SMALL = "tests.fixtures.small_ops:OPS"


def finished_log(path, **flags):
    header = Options(**flags).header().with_plan(Plan(["abs", "neg"], ["neg"], 1, {}))
    write_log(path, header, [Result("neg", "vmap", "float64", Status.PASS)])
    return path.read_text()


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (("--import", "a_rule"), "imports (none given against a_rule)"),
        (("--ops", "abs"), "ops (neg against abs)"),
        (("--checks", "grad"), "checks (vmap against grad)"),
        (("--seed", 3), "seed (0 against 3)"),
        (("--shard", "1/2"), "shard (none given against 1/2)"),
        (("--db", SMALL), f"db (none given against {SMALL})"),
    ],
)
def test_only_the_same_run_resumes(cli, tmp_path, flags, difference):
    before = finished_log(tmp_path / "log", ops="neg", checks="vmap")
    same = ("--ops", "neg", "--checks", "vmap", "--log", "log", "--resume")
    status, _, err = cli("update", *same, *flags)
    assert (status, difference in err) == (2, True), err
    assert (tmp_path / "log").read_text() == before


def test_a_log_of_format_1_does_not_resume(cli, tmp_path):
    header = {"format": 1, "target": vars(Options().target()), "total_ops": 3}
    (tmp_path / "log").write_text(f"{json.dumps(header)}\n")
    status, _, err = cli("run", "--log", "log", "--resume")
    assert (status, "cannot resume log: format 1" in err) == (2, True)


MY_OPS = """\
import torch


def scaled(x):
    from helper import SCALE

    return SCALE * x


OPS = [("scaled", scaled, lambda: (torch.rand(3),))]
"""


def test_a_log_resumes_only_while_the_code_is_the_same(shell):
    for name, text in {"my_ops": MY_OPS, "helper": "SCALE = 2", "rule": ""}.items():
        (shell.folder / f"{name}.py").write_text(text)
    command = ("update", "--db", "my_ops:OPS", "--import", "rule.py", "--checks", "vmap")
    command += ("--log", "log", "--resume")
    assert shell.cli(*command, "-n", 0).returncode == 0
    (shell.folder / "unrelated.py").write_text("")
    assert shell.cli(*command, "-n", 1).returncode == 0

    before = (shell.folder / "log").read_text()
    (shell.folder / "helper.py").write_text("SCALE = 3.5")
    (shell.folder / "rule.py").write_text("pass")
    done = shell.cli(*command, "-n", 0)
    assert (done.returncode, (shell.folder / "log").read_text()) == (2, before)
    assert "the code of helper and rule has changed" in done.stderr


@pytest.mark.parametrize("text", ["my only copy", '{"format": "csv"}', "[add]\npass: vmap\n"])
def test_another_kind_of_file_is_not_written_over(cli, tmp_path, text):
    (tmp_path / "mine").write_text(text)
    status, _, err = cli("run", "--log", "mine")
    assert (status, "run log" in err, (tmp_path / "mine").read_text()) == (2, True, text)


@pytest.mark.parametrize("path", ["/dev/null/junit.xml", "."])
def test_an_unwritable_report_is_refused_before_the_sweep(cli, path):
    status, out, err = cli("run", "--junitxml", path)
    assert (status, out, f"cannot write {path}" in err) == (2, "", True)


def test_an_empty_shard_writes_its_log(shell):
    arguments = ("run", "--db", SMALL, "--ops", "sine", "--checks", "vmap")
    for index in (1, 2):
        flags = ("--shard", f"{index}/2", "--log", index, "-n", index - 1)
        done = shell.cli(*arguments, *flags, PYTEST_PLUGINS="no_such_plugin")
    assert (done.returncode, run_log.read(shell.folder / "2").results) == (0, {})
    assert "Wrote 1 change" in shell.cli("update", "2", "1").stdout
