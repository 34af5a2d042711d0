"""Faults of PyTorch's machinery, which no op's author or rule can mend."""

from collections.abc import Callable
from dataclasses import replace

from vmap_conformance.checks.case import Case, Trial
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.records.result import Status
from vmap_conformance.runner.judge import Outcome

_NO_FORWARD_MODE = (
    "a limitation of PyTorch: an op with register_autograd has no forward mode, "
    "and torch silently returns zeros for its tangent"
)
_NO_FUNC_GRAD = (
    "a limitation of PyTorch: an op with register_autograd cannot be differentiated by torch.func"
)
_UNBATCHED_OUTPUT = (
    "a limitation of PyTorch: vmap misplaces an output that no batched input reaches, "
    "unless out_dims is 0"
)
CODES = frozenset(["custom-op-grad", "custom-op-zero-tangent", "unbatched-output"])


def attribute(outcome: Outcome, trial: Trial, retry: Callable[[Case], Outcome]) -> Outcome:
    """The outcome, named as PyTorch's limitation if it is one."""
    case = trial.case
    if outcome.status.is_fault and any(layout.out_dim for layout in case.layouts):
        # No rule ever sees out_dims, so what goes away with it is vmap's own doing.
        in_front = tuple(replace(layout, out_dim=0) for layout in case.layouts)
        if not retry(replace(case, layouts=in_front)).status.is_fault:
            return _named(outcome, case, "unbatched-output", _UNBATCHED_OUTPUT)
    if not case.sample.uses_custom_op:
        return outcome
    if "no-setup-context" in outcome.codes:
        return _named(outcome, case, "custom-op-grad", _NO_FUNC_GRAD)
    if trial.uses_forward_mode and outcome.status is Status.WRONG and not case.layouts:
        return _named(outcome, case, "custom-op-zero-tangent", _NO_FORWARD_MODE)
    if trial.uses_forward_mode and outcome.status in (Status.PASS, Status.FALLBACK):
        # The loop's tangents are zero as well, and that agreement is worth nothing.
        return _named(Outcome(Status.UNSUPPORTED), case, "custom-op-zero-tangent", _NO_FORWARD_MODE)
    return outcome


def _named(outcome: Outcome, case: Case, code: str, detail: str) -> Outcome:
    if Trait.USERS_OWN in case.sample.op.traits:
        outcome = Outcome(Status.UNSUPPORTED)
    return replace(outcome, codes=frozenset([code]), detail=detail)
