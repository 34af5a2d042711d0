"""Which ops `--ops` and `--reaching` pick."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.knowledge.name_keys import is_glob
from vmap_conformance.knowledge.name_search import NameSearch
from vmap_conformance.knowledge.names import shipped_index


def select_ops(
    known: Sequence[str], patterns: str | None, reaching: str | None = None, own_ops: bool = False
) -> list[str]:
    """In the order of `known`. An op's own name and a glob come before any other spelling."""
    if own_ops:
        if reaching is not None:
            raise UsageError("--reaching knows what torch's ops reach, but not a library's own")
        return select("op", patterns, known)
    search = cache(lambda: NameSearch(shipped_index(), known))
    chosen = set(known)
    if patterns is not None:
        chosen = set()
        for word in _words(patterns, "op"):
            chosen.update(_matching(word, known) or _ops_named(word, search()))
    if reaching is not None:
        chosen &= set(_ops_reaching(reaching, known, search()))
        if not chosen:
            among = f" among {patterns!r}" if patterns else ""
            raise UsageError(f"no op{among} reaches {reaching}")
    return [op for op in known if op in chosen]


def select(kind: str, patterns: str | None, known: Sequence[str]) -> list[str]:
    """The members of `known` that a comma-separated list of names and globs picks."""
    if patterns is None:
        return list(known)
    chosen: set[str] = set()
    for word in _words(patterns, kind):
        if not (matches := _matching(word, known)):
            raise unknown(kind, word, known)
        chosen.update(matches)
    return [name for name in known if name in chosen]


def _matching(word: str, known: Sequence[str]) -> list[str]:
    return [word] if word in known else [name for name in known if fnmatchcase(name, word)]


def _words(patterns: str, kind: str) -> list[str]:
    if words := [word for word in map(str.strip, patterns.split(",")) if word]:
        return words
    raise UsageError(f"the selection {patterns!r} names no {kind}")


def _ops_named(name: str, search: NameSearch) -> Collection[str]:
    if is_glob(name) and (matches := search.ops_matching(name)):
        return matches
    meaning = None if is_glob(name) else search.meaning(name)
    if meaning is None:
        raise search.unknown("op", name)
    if not meaning.ops:
        raise UsageError(f"no op of the sweep calls {meaning.name}")
    return meaning.ops


def _ops_reaching(patterns: str, known: Sequence[str], search: NameSearch) -> Iterator[str]:
    overloads: set[str] = set()
    for word in _words(patterns, "overload"):
        if not (named := search.overloads_named(word)):
            raise search.unknown("overload", word if "::" in word else f"aten::{word}")
        overloads.update(named)
    yield from search.reaching(overloads)
    # An op of a later release is not in the index, and may reach anything.
    yield from (op for op in known if op not in shipped_index().ops)
