"""Files as each release wrote them. They must keep opening, whole."""

from pathlib import Path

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


def test_run_log_2():
    run = run_log.merge([RELEASED / "log-2.jsonl"])
    assert (run.header.selected_ops, run.header.planned) == (["index_fill"], 2)
    assert [str(verdict) for verdict in run.verdicts.values()] == ["wrong values"] * 2
