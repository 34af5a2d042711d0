import pytest

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge.notes import read_notes
from vmap_conformance.results.result import Key


def test_notes(tmp_path):
    text = "[add  SUB]\r\nJac*\tjvp: See https://example.org/a#b, issue #1: it is known.\r\n"
    (tmp_path / "notes.txt").write_text(text, encoding="utf-8-sig")
    notes = read_notes([tmp_path])
    assert (
        notes.about(Key("sub", "jacfwd")) == "See https://example.org/a#b, issue #1: it is known."
    )
    assert notes.about(Key("sub", "vmap")) == ""


def test_notes_name_an_unknown_check(tmp_path):
    (tmp_path / "notes.txt").write_text("[add]\nvamp: text\n")
    with pytest.raises(UsageError, match=r"notes.txt:2: unknown check 'vamp'"):
        read_notes([tmp_path])
