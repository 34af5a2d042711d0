"""Hashes the user's code behind a sweep, so that `--resume` can tell that it was edited."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from inspect import getattr_static
from itertools import accumulate
from pathlib import Path

# An editable torch has thousands of modules, and the log records its version instead.
_NOT_THE_USERS = {"torch", "torchgen", "functorch", "vmap_conformance", "__main__"}
_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


def code_hashes(
    named: Collection[str], loaded: Iterable[str], libraries: Iterable[str] = ()
) -> dict[str, str]:
    """A hash for each of the user's modules by its name, and for each library by its file name.

    Args:
        named: The modules that the user gave, as to `--import`. Their packages count even if they
            are installed in site-packages, where any other module is ignored.
        loaded: The modules that importing those has loaded.
        libraries: The paths given to `torch.ops.load_library`.

    A function may import a module only when it is called, so import statements are followed too.
    """
    named_packages = {_package_of(name) for name in named}
    files = {path.name: path for path in map(Path, libraries) if not _is_installed(path)}
    pending, seen = {*named, *loaded}, set()
    while pending:
        seen.add(name := pending.pop())
        spec = None if _package_of(name) in _NOT_THE_USERS else _find(name)
        if not (spec and spec.origin and (path := Path(spec.origin)).is_file()):
            continue
        is_installed = _is_installed(path)
        if not is_installed or _package_of(name) in named_packages:
            files[name] = path
        if not is_installed and path.suffix == ".py":
            pending |= {*_imports_in(path, spec.parent or "")} - seen
    return {
        name: hashlib.sha256(files[name].read_bytes()).hexdigest()[:16] for name in sorted(files)
    }


def _package_of(name: str) -> str:
    return name.partition(".")[0]


def _is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, _INSTALLED))


def _find(name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, it imports no parent package, so it runs none of the user's code."""
    if name in sys.modules:
        # `getattr` would run the code of a lazy module.
        return getattr_static(sys.modules[name], "__spec__", None)
    parent_name, _, last = name.rpartition(".")
    if not parent_name:
        return find_spec(name)
    parent = _find(parent_name)
    folders = parent.submodule_search_locations if parent else None
    # Given the full name, a namespace package would look for its parent in sys.modules.
    spec = PathFinder.find_spec(last, folders) if folders else None
    if spec:
        spec.name = name
    return spec


def _imports_in(path: Path, package: str) -> Iterator[str]:
    """Every name that may be a module which the file imports: `a.b` gives `a` too."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # such a module cannot be imported, so it imports nothing
        return
    depth = package.count(".") + bool(package)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            yield from accumulate(name.split("."), "{}.{}".format)
