import pytest

from vmap_conformance.errors import UsageError
from vmap_conformance.records import run_log
from vmap_conformance.records.result import Result, Status
from vmap_conformance.records.run_log import Header
from vmap_conformance.records.target import Target


def write(path, *ops, release="2.13", shard=None, status=Status.PASS):
    run_log.start(path, Header(Target(release), shard=shard))
    for op in ops:
        run_log.append(path, Result(op, "vmap", "float64", status, detail='a "b"\n'))
    return path


def ops_of(run):
    return [key.op for key in run.results]


@pytest.mark.parametrize(("cut", "kept"), [(0, ["a", "b"]), (1, ["a", "b"]), (20, ["a"])])
def test_a_log_can_be_carried_on_wherever_it_was_cut(tmp_path, cut, kept):
    path = write(tmp_path / "log", "a", "b")
    path.write_bytes(path.read_bytes()[: -cut or None])
    assert ops_of(run_log.reopen(path)) == kept
    run_log.append(path, Result("c", "vmap", "float64", Status.PASS))
    assert ops_of(run_log.read(path)) == [*kept, "c"]


def test_another_kind_of_file_is_not_reopened(tmp_path):
    (tmp_path / "log").write_text("my only copy")
    with pytest.raises(UsageError, match="not a run log"):
        run_log.reopen(tmp_path / "log")
    assert (tmp_path / "log").read_text() == "my only copy"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', ":1: .*format 2 is unknown"),
        ('"2.13"', '"../x"', ":1: .*is no target"),
        ('"pass"', '"fine"', ":2: .*'fine'"),
        ('"op": "a"', '"op": 3', ":2: .*'op' cannot be 3"),
        ('"op": "a"', '"op": "a]\\n[b"', ":2: .*no name for an op"),
    ],
)
def test_damage_is_named(tmp_path, old, new, message):
    path = write(tmp_path / "log", "a")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        run_log.read(path)


def test_merging(tmp_path):
    first, third = (write(tmp_path / str(i), f"op{i}", shard=f"{i}/3") for i in (1, 3))
    with pytest.raises(UsageError, match="missing shards: 2/3"):
        run_log.merge([first, third])
    with pytest.raises(UsageError, match="mixed targets"):
        run_log.merge([first, write(tmp_path / "2", "op2", release="2.14", shard="2/3")])
    with pytest.raises(UsageError, match="disagrees"):
        run_log.merge([first, write(tmp_path / "2", "op1", shard="2/3", status=Status.WRONG)])
    second = write(tmp_path / "2", "op2", shard="2/3")
    assert ops_of(run_log.merge([first, second, third])) == ["op1", "op2", "op3"]
