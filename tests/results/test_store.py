import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fixtures.logs import write_log
from tests.slow.rules_no_worse import is_excused
from vmap_conformance.errors import UsageError
from vmap_conformance.results import expect_file
from vmap_conformance.results.changes import Change, Kind
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Key, Result, Status, Verdict
from vmap_conformance.results.run_header import Header
from vmap_conformance.results.run_log import Run
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target

STOCK = Target("2.13")
RULES = Target("2.13", rules=True)


def run_of(statuses, target=STOCK, checks=("vmap",), total_ops=99, **fields):
    results = [Result(op, c, "float64", Status(s)) for op, s in statuses.items() for c in checks]
    return Run(
        Header(target, total_ops=total_ops, planned=len(results), **fields),
        {result.key: result for result in results},
    )


def statuses(store, target=STOCK):
    return {key.op: verdict.status for key, verdict in store.read(target).items()}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.update(run_of({"add": "pass", "mul": "wrong"}))
    return store


def test_only_what_was_run_changes(store):
    changes = store.update(run_of({"add": "error", "sub": "pass"}))
    assert [(c.key.op, c.kind) for c in changes] == [("add", Kind.REGRESSION), ("sub", Kind.NEW)]
    assert statuses(store) == {"add": "error", "mul": "wrong", "sub": "pass"}


def test_a_second_update_and_a_dry_run_touch_nothing(store):
    before = (store.folder / STOCK.path).stat()
    assert store.update(run_of({"add": "pass"})) == []
    assert store.update(run_of({"add": "wrong"}), dry_run=True)
    assert (store.folder / STOCK.path).stat().st_mtime_ns == before.st_mtime_ns


def test_only_a_complete_run_prunes(store):
    store.update(run_of({"add": "pass"}, total_ops=1))
    assert "mul" in statuses(store)
    store.update(run_of({"add": "pass"}, checks=DEFAULT_CHECKS, total_ops=1))
    assert "mul" not in statuses(store)


def test_a_partial_rules_file_claims_only_what_was_run(store):
    assert len(store.update(run_of({"add": "pass"}, RULES))) == 1
    assert statuses(store, RULES) == {"add": "pass"}


def test_a_whole_rules_file_holds_only_what_differs(tmp_path):
    store = Store(tmp_path)
    for target, mul in [(STOCK, "wrong"), (RULES, "pass")]:
        changes = store.update(run_of({"add": "pass", "mul": mul}, target, DEFAULT_CHECKS, 2))
    assert {change.kind for change in changes} == {Kind.FIX}
    assert "[add]" not in (store.folder / RULES.path).read_text()
    assert statuses(store, RULES) == {"add": "pass", "mul": "pass"}


def test_a_file_keeps_the_backend_of_its_compiled_results(store):
    def backend_after(check, backend):
        store.update(run_of({"add": "pass"}, checks=[check], compile_backend=backend))
        return expect_file.read(store.folder / STOCK.path).compile_backend

    assert backend_after("compile_vmap", "inductor") == "inductor"
    assert backend_after("grad", "aot_eager") == "inductor"
    for target in (STOCK, RULES):
        with pytest.raises(UsageError, match="compile backend inductor, not aot_eager"):
            store.update(run_of({"mul": "pass"}, target, ["compile_grad"]))


def test_a_full_disk_loses_nothing(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        store.update(run_of({"add": "wrong"}))
    assert statuses(store) == {"add": "pass", "mul": "wrong"}
    assert {*os.listdir((store.folder / STOCK.path).parent)} - {".lock"} == {"cpu-float64.txt"}


def test_updates_at_once_all_land(store, shell):
    def update(i):
        run, temporary = run_of({f"op{i}.{j}": "pass" for j in range(500)}), shell.folder / str(i)
        temporary.mkdir()
        write_log(temporary / "log", run.header, run.results.values())
        return shell.cli("update", f"{i}/log", "--expected", store.folder, TMPDIR=str(temporary))

    with ThreadPoolExecutor(8) as pool:
        assert [done.returncode for done in pool.map(update, range(8))] == [0] * 8
    assert len(statuses(store)) == 2 + 8 * 500


def test_a_file_is_partial_until_every_op_is_in_it(tmp_path):
    store = Store(tmp_path)
    for op, is_partial in [("add", True), ("mul", False), ("add", False)]:
        store.update(run_of({op: "pass"}, checks=DEFAULT_CHECKS, total_ops=2))
        assert store.is_partial(STOCK) == is_partial
    assert "partial" not in (tmp_path / STOCK.path).read_text()
    store.update(run_of({"add": "pass"}, RULES, DEFAULT_CHECKS, total_ops=2))
    assert store.is_partial(RULES)


@pytest.mark.parametrize("form", ["markdown", "csv", "json", "html", "svg"])
def test_reports_keep_the_shipped_targets_and_mark_a_partial_one(cli, form):
    Store.locate(None).update(run_of({"abs": "wrong"}, Target("2.9")))
    status, out, err = cli("table", "--format", form, "--ops", "abs")
    assert (status, "torch-2.14" in out) == (0, True)
    assert err.startswith("torch-2.9/cpu-float64 (partial)") and err.count("\n") == 1
    marks = {"json": '"partial": ["torch-2.9/cpu-float64"]', "html": '"isPartial":true', "csv": ""}
    assert marks.get(form, "torch-2.9/cpu-float64 (partial)") in out


def test_diff_takes_no_op_for_removed_that_a_partial_file_lacks(cli):
    Store.locate(None).update(run_of({"abs": "wrong"}, Target("2.9")))
    status, out, _ = cli("diff", "torch-2.13", "torch-2.9")
    assert (status, out) == (1, "Regressions (1)\n  abs vmap: pass -> wrong\n")


def test_a_damaged_file_is_left_alone(store):
    path = store.folder / STOCK.path
    path.write_text("format 1\n=======\n")
    with pytest.raises(UsageError, match="merge conflict"):
        store.update(run_of({"add": "pass"}))
    assert path.read_text() == "format 1\n=======\n"


def test_site_packages_and_another_lists_files_are_never_written(store):
    with pytest.raises(UsageError, match="site-packages"):
        Store(store.folder / "site-packages" / "expected").update(run_of({"add": "pass"}))
    with pytest.raises(UsageError, match="another list of ops"):
        Store(store.folder, own_ops=True).update(run_of({"mine": "pass"}))


def test_defaults_are_read_and_carried_over_but_not_written(store, tmp_path):
    local = Store(tmp_path / "local", defaults=store.folder)
    local.update(run_of({"add": "error"}))
    assert statuses(local) == {"add": "error", "mul": "wrong"}
    assert statuses(store)["add"] == "pass"


def test_nearest_release(store):
    store.update(run_of({"add": "pass"}, Target("2.9")))
    assert store.nearest(Target("2.20")) == STOCK
    assert store.nearest(Target("2.10")) == Target("2.9")
    assert store.nearest(Target("2.13", "cuda")) is None


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("pass", "fallback", Kind.REGRESSION),
        ("pass", "untested", Kind.REGRESSION),
        ("wrong dtype", "wrong dtype values", Kind.REGRESSION),
        ("untested", "error", Kind.REGRESSION),
        ("wrong", "untested", Kind.OTHER),
        ("untested", "fallback", Kind.OTHER),
        ("wrong", "unsupported", Kind.FIX),
    ],
)
def test_kinds_of_change(before, after, kind):
    old, new = (Verdict(Status(s), r) for s, _, r in (v.partition(" ") for v in (before, after)))
    assert Change(Key("op", "vmap"), old, new).kind is kind


@pytest.mark.parametrize("target", [t for t in Store(SHIPPED).targets() if t.rules], ids=str)
def test_the_recorded_rules_are_never_worse_than_stock(target):
    store = Store(SHIPPED)
    stock, ours = store.read(target.stock), store.read(target)
    tested = (key for key in ours if stock[key].status is not Status.UNTESTED)
    worse = [key for key in tested if ours[key].status.severity > stock[key].status.severity]
    results = [Result(*key, target.dtype, *ours[key]) for key in worse]
    assert [r for r in results if not is_excused(r, stock[r.key].status)] == []
