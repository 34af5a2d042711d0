"""Making the index of names, for a few ops."""

import pytest

from vmap_conformance.knowledge.names import NameIndex, shipped_index
from vmap_conformance.results.target import installed_torch, minor_version

OPS = ["index_copy", "nn.functional.unfold"]


@pytest.mark.skipif(minor_version(installed_torch()) != shipped_index().torch, reason="its release")
def test_a_new_index_agrees_with_the_shipped_one(shell):
    """Spellings, modules and vmap's support are made anew for every op."""
    done = shell.cli("index", "--ops", ",".join(OPS), "-o", "names.json")
    assert (done.returncode, done.stderr) == (0, "")
    made = NameIndex.from_json((shell.folder / "names.json").read_text())
    assert "aten::col2im" in made.ops["nn.functional.unfold"].backward
    is_current = made == shipped_index()
    assert is_current, "run `vmap-conformance index`, as docs/architecture.md describes"
