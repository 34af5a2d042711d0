from dataclasses import replace
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from vmap_conformance.errors import UsageError
from vmap_conformance.results import expect_file, stanzas
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.expect_file import ExpectFile
from vmap_conformance.results.result import Key, Status, Verdict, by_op

BODY = "format 3\n\n[histc]\nfallback aten::a.Tensor aten::b: vmap vmap_nested\npass: grad\n"
CLEAN = BODY + "end\n"
VERDICTS = {
    Key("histc", "vmap"): Verdict(Status.FALLBACK, "aten::a.Tensor aten::b"),
    Key("histc", "vmap_nested"): Verdict(Status.FALLBACK, "aten::a.Tensor aten::b"),
    Key("histc", "grad"): Verdict(Status.PASS),
}


def read(tmp_path, content):
    path = tmp_path / "file.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return expect_file.read(path).verdicts


def test_rendering():
    assert_expected_inline(
        expect_file.render(ExpectFile(by_op(VERDICTS), compile_backend="aot_eager")),
        """\
# Written by `vmap-conformance update`. Notes and links belong in notes.txt.
format 3
compile-backend aot_eager

[histc]
fallback aten::a.Tensor aten::b: vmap vmap_nested
pass: grad

end
""",
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\n", " # why\n# more\n"),
        CLEAN.rstrip(),
        "FORMAT 3\n[ histc ]\nPass: GRAD\nFALLBACK ATEN::B aten::a.Tensor : vmap_nested VMAP\nEND",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == VERDICTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BODY + "<<<<<<< HEAD\n", ":6: unresolved merge conflict"),
        (BODY + "[histc]\n", r":6: duplicate \[histc\], first on line 3"),
        (BODY + "wrong values: grad\nend", ":6: duplicate entry for grad"),
        (BODY + "pas: jvp\nend", ":6: unknown status 'pas'; did you mean pass"),
        (BODY + "pass: jpv\nend", ":6: unknown check 'jpv'; did you mean jvp"),
        (BODY + "pass jvp\nend", ":6: expected `status"),
        (CLEAN.replace("format 3", "format 4"), ":1: format 4 is unknown"),
        (CLEAN.replace("\n\n", "\nbackend x\n"), r":2: expected an \[op\], or once each"),
        (CLEAN + "[late]\npass: vmap\n", ":6: `end` must be the last line"),
        (CLEAN + "format 3\n", ":7: a second `format` line"),
        (BODY, ":5: the file is cut off here"),
        ("", ":1: not an expect file"),
        (BODY.encode() + b"\xff", ":6: not UTF-8"),
    ],
)
def test_damage_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"file.txt{message}"):
        read(tmp_path, content)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    text = expect_file.render(ExpectFile({op: by_op(VERDICTS)["histc"] for op in ("a", "end")}))
    for size in range(len(text.rstrip())):
        with pytest.raises(UsageError, match=r"file\.txt:\d+: "):
            read(tmp_path, text[:size])


def test_size_limit(tmp_path):
    with pytest.raises(UsageError, match="larger than the limit of 16 MiB"):
        read(tmp_path, b"#" * (stanzas.MAX_BYTES + 1))


def test_letter_case_of_ops_is_forgiven_unless_it_tells_two_apart():
    written = {Key(op, "vmap"): Verdict(Status.PASS) for op in ("ADD", "T")}
    assert [key.op for key in expect_file.respelled(written, ["add", "t"])] == ["add", "T"]


names = st.text("abT_.:|<[]=#é", min_size=1, max_size=8)
codes = (
    st.sets(st.sampled_from(["values", "no-rule", "aten::add.Tensor"])).map(sorted).map(" ".join)
)
verdicts = st.dictionaries(
    st.builds(Key, names, st.sampled_from(DEFAULT_CHECKS)),
    st.builds(Verdict, st.sampled_from(Status), codes),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(verdicts, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([None, "My_backend"]))
def test_round_trip(verdicts, own_ops, is_partial, is_overlay, backend):
    file = ExpectFile(by_op(verdicts), own_ops, is_partial, is_overlay, backend)
    text = expect_file.render(file)
    assert expect_file.parse(Path("file.txt"), text) == file
    assert expect_file.render(replace(file, grid=by_op(dict(reversed(verdicts.items()))))) == text
