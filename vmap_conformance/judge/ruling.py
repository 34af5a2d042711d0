"""What the judge says of one case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vmap_conformance._torch.pytree import tree_leaves
from vmap_conformance.checks.case import Trial
from vmap_conformance.judge.compare import Tolerance, tolerance_for
from vmap_conformance.ops.tensors import identical
from vmap_conformance.results.result import Status
from vmap_conformance.transforms.steps import Form


class Evidence(NamedTuple):
    """What a script must compare to show wrong values, and to pass once they are mended."""

    tolerance: Tolerance
    entries: Sequence[int] | None = None  # only these, since others have an excuse
    differences: Sequence[Form] | None = None  # the oracle, if it is not the plain reference


@dataclass(frozen=True)
class Ruling:
    status: Status
    codes: frozenset[str] = frozenset()
    detail: str = ""
    compared: bool = False
    trivial: bool = False  # all that was compared is empty or constant
    excused: frozenset[str] = frozenset()  # the codes of excuses and missing oracles
    got: Any = None
    want: Any = None
    evidence: Evidence | None = None


def no_verdict(*excused: str) -> Ruling:
    """A case is never dropped without a code that says why."""
    assert excused
    return Ruling(Status.UNTESTED, excused=frozenset(excused))


def shortfall(status: Status, code: str, detail: str, **fields: Any) -> Ruling:
    return Ruling(status, frozenset([code]), detail, status is not Status.UNSUPPORTED, **fields)


def tolerance_of(trial: Trial) -> Tolerance:
    op = trial.case.sample.op
    default = tolerance_for(trial.precision)
    atol = default.atol if op.atol is None else op.atol
    rtol = default.rtol if op.rtol is None else op.rtol
    return Tolerance(rtol, atol + (op.backward_noise if trial.order else 0))


def has_constant_lanes(tree: Any, dim: int) -> bool:
    batches = (leaf.movedim(dim, 0) if dim else leaf for leaf in tree_leaves(tree))
    return all(identical(batch[1:], batch[:-1]) for batch in batches)
