import sys

import pytest

from vmap_conformance.sweep.user_code import code_hashes

FILES = {
    "mine/__init__.py": "",
    "mine/ops.py": "import pytest, torch\nfrom . import near\ndef f():\n    import far.in_it.lazy",
    "mine/near.py": "from .deep.leaf import *\nfrom .... import too_far_up",
    "mine/deep/__init__.py": "raise RuntimeError('hashing runs no code')",
    "mine/deep/leaf.py": "this is not Python",
    "mine/unused.py": "",
    "far/in_it/lazy.py": "",
    "by_importlib.py": "",
    "libmine.so": "",
}
MODULES = ["far.in_it.lazy", "mine", "mine.deep", "mine.deep.leaf", "mine.near", "mine.ops"]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_imports_are_followed_within_the_users_tree_and_none_is_run(tree):
    assert list(code_hashes(["mine.ops"], [])) == MODULES
    assert "mine" not in sys.modules


def test_loaded_modules_and_libraries_count(tree):
    hashes = code_hashes([], ["by_importlib", "json", "pytest"], [str(tree / "libmine.so")])
    assert list(hashes) == ["by_importlib", "libmine.so"]


def test_an_installed_package_counts_only_if_it_is_named():
    assert list(code_hashes(["click"], ["click.core", "pytest"])) == ["click", "click.core"]


def test_an_edit_changes_the_hash_of_its_module_alone(tree):
    before = code_hashes(["mine.ops"], [])
    (tree / "far/in_it/lazy.py").write_text("EDITED = True")
    after = code_hashes(["mine.ops"], [])
    assert [name for name in before if before[name] != after[name]] == ["far.in_it.lazy"]
