"""The names of checks: the default ones, and any stack of transforms."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise

from vmap_conformance.errors import UsageError, unknown

DEFAULT_CHECKS = (
    "vmap",
    "vmap_nested",
    "vmap_empty",
    "vmap_inplace",
    "vmap_random",
    "vmap_errors",
    "vmap_dtypes",
    "grad",
    "jvp",
    "jacrev",
    "jacfwd",
    "vmap_grad",
    "vmap_jvp",
    "grad_vmap",
    "hessian",
    "jacfwd_jacfwd",
    "jacrev_jacfwd",
    "jacrev_jacrev",
)

TORCH_FUNC_STEPS = (
    *("vmap", "grad", "vjp", "jvp", "jacrev", "jacfwd", "hessian"),
    *("linearize", "functionalize"),
)
STEPS = (*TORCH_FUNC_STEPS, "backward", "compile")
MAX_DEPTH = 5


@lru_cache(maxsize=1024)
def require_check(name: str) -> None:
    """Raises UsageError unless `name` is a default check or a possible stack."""
    if name not in DEFAULT_CHECKS:
        steps_of(name)


def steps_of(name: str) -> tuple[str, ...]:
    """The steps of a stack such as `grad_vmap_hessian`, outermost first."""
    steps = tuple(name.split("_"))
    if strange := [step for step in steps if step not in STEPS]:
        error = unknown("check", name[:60], {*DEFAULT_CHECKS, *STEPS})
        stack = f"{strange[0][:60]!r} is no step of a stack; those are {', '.join(STEPS)}"
        raise UsageError(f"{error} ({stack})")
    if cause := _why_impossible(steps):
        raise UsageError(f"impossible stack {name[:60]!r}: {cause}")
    return steps


def _why_impossible(steps: Sequence[str]) -> str:
    if len(steps) > MAX_DEPTH:
        return f"it has {len(steps)} steps, and the limit is {MAX_DEPTH}"
    if steps.count("compile") > 1:
        return "an outer compile would swallow the inner one"
    for outer, inner in pairwise(steps):
        if inner == "backward" and outer != "backward":
            return f"backward is plain autograd, which cannot run inside {outer}; use grad there"
    return ""


def in_order(names: Iterable[str]) -> list[str]:
    """Without repeats: default checks as listed, then other stacks by name."""
    return sorted(set(names), key=rank_of)


def rank_of(name: str) -> tuple[int, str]:
    return DEFAULT_CHECKS.index(name) if name in DEFAULT_CHECKS else len(DEFAULT_CHECKS), name


def matching(pattern: str) -> list[str]:
    """The check of this name, or the default checks that this glob matches."""
    if not set(pattern) & set("*?["):
        require_check(pattern)
        return [pattern]
    if matches := [name for name in DEFAULT_CHECKS if fnmatchcase(name, pattern)]:
        return matches
    choices = ", ".join(DEFAULT_CHECKS)
    raise UsageError(f"unknown check {pattern[:60]!r}; choose from {choices}, or spell out a stack")


def select_checks(patterns: str | None, default: Sequence[str] = DEFAULT_CHECKS) -> list[str]:
    """The checks that a comma-separated list of names, stacks and globs picks."""
    if patterns is None:
        return list(default)
    words = filter(None, map(str.strip, patterns.split(",")))
    if chosen := in_order(name for word in words for name in matching(word)):
        return chosen
    raise UsageError(f"the selection {patterns!r} names no check")
