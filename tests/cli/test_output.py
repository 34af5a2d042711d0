"""Output that goes somewhere other than a plain file or a UTF-8 terminal."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs pipes and limits")
ODD_NAMES = """\
from tests.fixtures.small_ops import OPS

_, leaky, draw = next(entry for entry in OPS if entry[0] == "leaky")
ODD = [(name, leaky, draw) for name in ("a|b", "a:b", "\\u6570", "long" * 99)]
"""


def test_a_pipe_is_written_to_and_stays(cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        text = pool.submit(pipe.read_text)
        assert cli("table", "--ops", "abs", "-o", pipe)[0] == 0
    assert pipe.is_fifo() and "`abs`" in text.result()


def test_a_descriptor_is_written_to_where_it_stands(shell):
    command = subprocess.list2cmdline(shell.command("table", "--ops", "abs", "-o", "/dev/stdout"))
    shell.run(["bash", "-c", f"(echo earlier; {command}; echo later) > out"])
    text = (shell.folder / "out").read_text()
    assert text.startswith("earlier\n# Status") and text.endswith("|\nlater\n")


def test_a_log_may_be_a_pipe(shell):
    os.mkfifo(pipe := shell.folder / "pipe")
    with ThreadPoolExecutor() as pool:
        text = pool.submit(pipe.read_text)
        flags = ("--db", "tests.fixtures.small_ops:OPS", "--checks", "vmap", "-n", 0)
        assert shell.cli("update", *flags, "--log", pipe).returncode == 0
    assert len(text.result().splitlines()) == 4


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_does_not_fit_is_an_error(shell, unbuffered):
    command = subprocess.list2cmdline(shell.command("table", "--target", "torch-2.13"))
    done = shell.run(["bash", "-c", f"ulimit -f 8; {command} > out"], PYTHONUNBUFFERED=unbuffered)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot write the output" in done.stderr


def status_when_nobody_reads(shell, *args):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        options = {"cwd": shell.folder, "env": shell.env, "stdout": closed, "stderr": closed}
        return subprocess.run(shell.command(*args), check=False, **options).returncode


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("--help", 0),
        ("lookup mm", 0),
        ("table --ops abs", 0),
        ("table --ops abs -o /dev/stdout", 0),
        ("diff torch-2.13 torch-2.13", 0),
        ("diff torch-2.13/cpu-float64-rules torch-2.13", 1),
        ("diff torch-2.13 nothing", 2),
    ],
)
def test_a_closed_pipe_changes_no_exit_status(shell, command, status):
    assert status_when_nobody_reads(shell, *command.split()) == status


def test_files_are_written_though_nobody_reads_the_output(shell):
    ops = ("--db", "tests.fixtures.small_ops:OPS")
    assert status_when_nobody_reads(shell, "explain", "leaky", "vmap,vmap_nested", *ops) == 0
    assert len(list(shell.folder.glob("repro_leaky_*.py"))) == 2
    flags = ("--checks", "vmap", "-n", 0, "--log", "/dev/stdout")
    assert status_when_nobody_reads(shell, "update", *ops, *flags) == 0
    assert "[leaky]" in next(shell.folder.glob("expected/*/*.txt")).read_text()


def test_odd_names_get_a_script_each_and_reach_any_terminal(shell):
    (shell.folder / "odd.py").write_text(ODD_NAMES)
    done = shell.cli("explain", "*", "vmap", "--db", "odd:ODD", PYTHONIOENCODING="latin-1")
    assert (done.returncode, "\\u6570 under vmap: wrong" in done.stdout) == (0, True)
    assert len(list(shell.folder.glob("repro_*.py"))) == 4
