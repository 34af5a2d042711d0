import pytest

from tests.fixtures.logs import write_log
from vmap_conformance.errors import UsageError
from vmap_conformance.results import run_log
from vmap_conformance.results.result import Result, Status
from vmap_conformance.results.run_header import Header
from vmap_conformance.results.target import Target


def write(path, *ops, release="2.13", status=Status.PASS, **fields):
    results = [Result(op, "vmap", "float64", status, detail='a "b"\n') for op in ops]
    write_log(path, Header(Target(release), **{"planned": len(ops), **fields}), results)
    return path


def ops_of(run):
    return [key.op for key in run.results]


@pytest.mark.parametrize(("cut", "kept"), [(0, ["a", "b"]), (1, ["a", "b"]), (20, ["a"])])
def test_a_log_opens_wherever_it_was_cut(tmp_path, cut, kept):
    path = write(tmp_path / "log", "a", "b")
    path.write_bytes(path.read_bytes()[: -cut or None])
    (run,) = run_log.read_if_begun(path)
    assert (ops_of(run), run.is_cut_short) == (kept, len(kept) < 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_by_an_editor_reads_alike(tmp_path, encoding):
    path = write(tmp_path / "log", "a", "b")
    clean = run_log.read(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert run_log.read(path) == clean


def test_another_encoding_is_named(tmp_path):
    path = write(tmp_path / "log", "a")
    path.write_bytes(path.read_bytes().replace(b'"a"', b'"\xe9"'))
    with pytest.raises(UsageError, match="log:2: not UTF-8 text"):
        run_log.read(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 4', ":1: .*format 4 is unknown"),
        ('"planned": 1', '"planned": null', ":1: .*no number in the 'planned' field"),
        ('"planned": 1', '"planned": -1', r":1: .*Expected `int` >= 0 - at `\$.planned`"),
        ('"imports": null', '"imports": "a"', r":1: .*got `str` - at `\$.imports`"),
        ('"rules": false', '"rules": "no"', r":1: .*at `\$.target.rules`"),
        ('"shard": null', '"shard": "3/2"', ":1: .*a shard is I/N"),
        ('"aot_eager"', '"a\\n[b]"', r":1: .*at `\$.compile_backend`"),
        ('"format": 2, ', "", ":1: .*no 'format' field"),
        ('"check": "vmap", ', "", ":2: .*missing required field `check`"),
        ('"vmap"', '"vamp"', ":2: .*unknown check 'vamp'"),
        ('"excused": {}', '"excused": {"a": true}', r":2: .*got `bool` - at `\$.excused"),
        ('{"op"', '[]\n{"op"', ":2: .*Expected `object`, got `array`"),
        ('{"op"', "{op", ":2: .*it is not JSON"),
        ('"2.13"', '"../x"', ":1: .*is no target"),
        ('"pass"', '"fine"', ":2: .*'fine'"),
        ('"op": "a"', '"op": 3', r":2: .*Expected `str`, got `int` - at `\$.op`"),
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


@pytest.mark.parametrize(
    ("field", "one", "other"),
    [
        ("seed", 0, 1),
        ("thorough", False, True),
        ("imports", [], ["my_rules"]),
        ("db", "a:OPS", "b:OPS"),
        ("ops", "", "linalg.*"),
        ("checks", ["vmap"], ["grad", "vmap"]),
    ],
)
def test_shards_of_different_runs_do_not_merge(tmp_path, field, one, other):
    first = write(tmp_path / "1", "a", shard="1/2", **{field: one})
    second = write(tmp_path / "2", "b", shard="2/2", **{field: other})
    with pytest.raises(UsageError, match=f"differ in {field} "):
        run_log.merge([first, second], partial=True)


def test_a_partial_log_needs_the_flag(tmp_path, cli):
    write(tmp_path / "log", "neg", planned=26, total_ops=795)
    for command in (("diff", "torch-2.13", "log"), ("update", "log")):
        status, out, err = cli(*command)
        assert (status, out, (tmp_path / "expected").exists()) == (2, "", False)
        assert "log is partial: it has 1 of 26 results" in err
        assert cli(*command, "--partial")[0] == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"total_ops": 4}, "differ in total ops"), ({"selected_ops": ["a", "b"]}, "both have a")],
)
def test_shards_of_different_lists_do_not_merge(tmp_path, fields, message):
    first = write(tmp_path / "1", "a", shard="1/2", selected_ops=["a"])
    with pytest.raises(UsageError, match=message):
        run_log.merge([first, write(tmp_path / "2", "b", shard="2/2", **fields)])


@pytest.mark.parametrize(
    ("op", "skipped", "message"),
    [("b", 0, "a second header"), ("b", 1, "did not select b"), ("a", 1, "another result for a")],
)
def test_lines_of_another_log_are_refused(tmp_path, op, skipped, message):
    path = write(tmp_path / "log", "a", selected_ops=["a"])
    other = write(tmp_path / "other", op, status=Status.WRONG).read_text().splitlines(True)
    path.write_text(path.read_text() + "".join(other[skipped:]))
    with pytest.raises(UsageError, match=f"log:3: .*{message}"):
        run_log.read(path)
