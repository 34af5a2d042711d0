"""The kinds of file that `diff` takes. tests/reports has its output."""

import os
from pathlib import Path

import pytest

from tests.fixtures.logs import write_log
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Result, Status
from vmap_conformance.results.run_header import Header
from vmap_conformance.results.target import Target

STOCK, RULES = Target("2.13"), Target("2.13", rules=True)
REGRESSION = (1, "Regressions (1)\n  b vmap: pass -> crash\n", "")


@pytest.fixture
def record(cli):
    """Writes the log `folder`.jsonl of a full sweep of two ops, and returns its expect file."""

    def record(folder, b_under_vmap="pass", target=STOCK):
        statuses = {(op, check): "pass" for op in "ab" for check in DEFAULT_CHECKS}
        statuses["b", "vmap"] = b_under_vmap
        results = [Result(*key, "float64", Status(status)) for key, status in statuses.items()]
        header = Header(target, total_ops=2, planned=len(results))
        write_log(Path(f"{folder}.jsonl"), header, results)
        assert cli("update", f"{folder}.jsonl", "--expected", folder)[0] == 0
        return Path(folder, target.path)

    return record


@pytest.fixture
def piped():
    """What the shell makes of `<(cat path)`."""
    readers = []

    def piped(path):
        reader, writer = os.pipe()
        readers.append(reader)
        with open(writer, "wb") as file:
            file.write(Path(path).read_bytes())
        return f"/dev/fd/{reader}"

    yield piped
    for reader in readers:
        os.close(reader)


def test_a_log_is_told_from_an_expect_file_by_its_content(cli, record):
    record("old")
    new = record("new", "crash").rename("file.jsonl")
    assert cli("diff", Path("old.jsonl").rename("log.txt"), new) == REGRESSION


def test_either_side_may_be_a_pipe(cli, record, piped):
    old, new = record("old"), record("new", "crash")
    assert cli("diff", piped(old), new) == REGRESSION
    assert cli("diff", piped("old.jsonl"), piped(new)) == REGRESSION
    assert cli("diff", old, piped("new.jsonl")) == REGRESSION


@pytest.mark.parametrize("old_text", [None, "format 1\n"])
def test_a_piped_rules_file_is_completed_from_the_other_side(cli, record, piped, old_text):
    record("mine")
    old = record("mine", target=RULES).rename("old.txt")
    old.write_text(old_text or old.read_text())
    assert cli("diff", piped(old), record("mine", "crash", RULES)) == REGRESSION


def test_two_rules_files_without_their_stock_file_are_refused(cli, record, piped):
    record("mine")
    old, new = (piped(record("mine", status, RULES)) for status in ("pass", "crash"))
    status, _, err = cli("diff", old, new)
    assert (status, "holds only the results that batch_rules changes" in err) == (2, True)


@pytest.mark.parametrize("side", [0, 1])
def test_a_file_that_lost_its_last_section_is_refused(cli, record, side):
    files = record("old"), record("new", "crash")
    files[side].write_text(files[side].read_text().partition("[b]")[0])
    status, out, err = cli("diff", *files)
    assert (status, out) == (2, "")
    assert f"{files[side]}:6: the file is cut off here" in err
