import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
DEADLY = ("--db", "tests.fixtures.deadly_ops:OPS", "--checks", "vmap")


@pytest.mark.parametrize(("workers", "method"), [(0, "fork"), (2, "fork"), (0, "spawn")])
def test_a_death_costs_one_result(shell, workers, method):
    arguments = (*DEADLY, "--timeout", 5, "-n", workers)
    if method == "spawn":  # each new process takes seconds
        arguments += ("--ops", "*_fine,hangs,segfaults")
    results = shell.results(*arguments, VMAP_CONFORMANCE_START_METHOD=method)
    wanted = {"aborts": "crash", "hangs": "timeout", "segfaults": "crash", "starves": "crash"}
    assert {op for op, _ in results} >= {"a_fine", "hangs", "segfaults", "z_fine"}
    for (op, _), result in results.items():
        assert ("on a first attempt" in result["detail"]) == (op == "aborts_once")
        assert result["status"] == wanted.get(op, "pass"), result
        assert op not in wanted or f"{op}(float64[4]) (sample 0); in_dims=" in result["case"]


def test_fifty_crashes(shell):
    results = shell.results("--db", "tests.fixtures.deadly_ops:FIFTY", "--checks", "vmap", "-n", 2)
    assert sorted(result["status"] for result in results.values()) == ["crash"] * 50 + ["pass"]


def test_what_one_op_leaves_behind_is_not_the_fault_of_the_next(shell):
    arguments = ("--db", "tests.fixtures.deadly_ops:SPOILERS", "--checks", "vmap", "-n", 0)
    assert [result["status"] for result in shell.results(*arguments).values()] == ["pass"] * 8


def test_only_a_new_fault_is_run_again_in_a_fresh_process(shell):
    arguments = ("--db", "tests.fixtures.deadly_ops:TELLING", "--checks", "vmap", "-n", 0)
    processes = shell.folder / "processes"
    assert shell.cli("update", *arguments).returncode == 0
    assert len(set(processes.read_text().split())) == 2
    processes.unlink()
    assert shell.cli("run", *arguments).returncode == 0
    assert len(set(processes.read_text().split())) == 1


def test_a_crash_is_explained_with_a_script(shell):
    done = shell.cli("explain", "aborts", "vmap", "--db", "tests.fixtures.deadly_ops:OPS")
    assert "the process died with SIGABRT" in done.stdout
    assert "Deadly.apply(x0)" in (shell.folder / "repro_aborts_vmap.py").read_text()


def test_a_crash_while_shrinking_is_not_the_verdict(shell):
    done = shell.cli("explain", "fragile", "vmap", "--db", "tests.fixtures.deadly_ops:FRAGILE")
    assert "fragile under vmap: wrong values" in done.stdout
    assert "shrunk" not in done.stdout
    assert (shell.folder / "repro_fragile_vmap.py").exists()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(("workers", "ending"), [(1, signal.SIGKILL), (0, signal.SIGINT)])
def test_an_ended_update_leaves_nothing_behind_and_resumes(shell, workers, ending):
    arguments = ("update", *DEADLY, "--ops", "a_fine,hangs,z_fine", "--log", "log", "-n", workers)
    process = subprocess.Popen(
        shell.command(*arguments, "--junitxml", "junit.xml"),
        cwd=shell.folder,
        env=shell.env,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    marker, log = shell.folder / "hanging.pid", shell.folder / "log"
    wait_for(lambda: marker.exists() and marker.read_text() and log.exists())
    helpers = marker.read_text().split()
    os.kill(process.pid, ending)
    assert process.wait(60) == (130 if ending == signal.SIGINT else -ending)
    wait_for(lambda: not any(map(is_running, helpers)))
    assert not (shell.folder / "expected").exists()
    assert ("Cut short after 1 of 3" in process.stdout.read()) == (ending == signal.SIGINT)
    if ending == signal.SIGINT:
        assert "cut short" in ElementTree.parse(shell.folder / "junit.xml").findtext(".//error")
    assert "log is partial" in shell.cli("update", "log").stderr

    log.write_text(log.read_text() + '{"op": "han')
    assert shell.cli(*arguments, "--resume", "--timeout", 3).returncode == 0
    (file,) = shell.folder.glob("expected/*/*.txt")
    assert "[a_fine]\npass: vmap\n\n[hangs]\ntimeout: vmap\n\n[z_fine]" in file.read_text()
    assert log.read_text().count('"op": "a_fine"') == 1
