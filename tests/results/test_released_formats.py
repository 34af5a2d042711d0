"""Files as each release wrote them. They must keep opening, whole."""

import shutil
from pathlib import Path

import pytest

from vmap_conformance.results import expect_file, run_log
from vmap_conformance.results.target import Target

RELEASED = Path(__file__).with_name("released")


def test_expect_file_1():
    verdicts = expect_file.read(RELEASED / "expect-1.txt").verdicts
    assert len(verdicts) == 18
    assert verdicts["histc", "vmap"] == ("fallback", "aten::histc")


def test_run_log_1():
    run = run_log.read(RELEASED / "log-1.jsonl")
    assert run.header.target == Target("2.13")
    assert [str(verdict) for verdict in run.verdicts.values()] == ["wrong values"] * 2
    assert all(result.cases and result.case and result.detail for result in run.results.values())


def test_expect_file_2():
    file = expect_file.read(RELEASED / "expect-2.txt")
    assert file.is_partial
    assert len(file.verdicts) == 26
    assert file.verdicts["histc", "vmap"] == ("fallback", "aten::histc")


def test_expect_file_3():
    file = expect_file.read(RELEASED / "expect-3.txt")
    assert (file.is_partial, file.compile_backend, len(file.verdicts)) == (True, "aot_eager", 12)
    assert file.verdicts["histc", "vmap"] == ("fallback", "aten::histc")


@pytest.mark.parametrize(("name", "is_partial"), [("expect-1.txt", False), ("expect-2.txt", True)])
def test_update_migrates_a_file_and_loses_nothing(cli, tmp_path, name, is_partial):
    path = tmp_path / "old" / Target("2.13").path
    path.parent.mkdir(parents=True)
    shutil.copy(RELEASED / name, path)
    assert cli("update", RELEASED / "log-2.jsonl", "--expected", "old")[0] == 0
    added = run_log.read(RELEASED / "log-2.jsonl").verdicts
    file = expect_file.read(path)
    assert file.verdicts == expect_file.read(RELEASED / name).verdicts | added
    assert (file.is_partial, file.compile_backend) == (is_partial, "aot_eager")
    assert "\nformat 3\n" in path.read_text()


def test_run_log_2():
    run = run_log.merge([RELEASED / "log-2.jsonl"])
    assert (run.header.selected_ops, run.header.planned) == (["index_fill"], 2)
    assert [str(verdict) for verdict in run.verdicts.values()] == ["wrong values"] * 2
