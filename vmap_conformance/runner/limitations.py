"""Faults that belong to PyTorch's support for custom ops, which an op's author cannot mend."""

from dataclasses import replace

from vmap_conformance.checks.case import Trial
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


def attribute(outcome: Outcome, trial: Trial) -> Outcome:
    """The outcome, named as PyTorch's limitation if it is one."""
    sample = trial.case.sample
    lacks_setup_context = "no-setup-context" in outcome.codes
    # Under vmap_jvp both sides give zeros, and that agreement is worth nothing.
    is_suspect = trial.uses_forward_mode and outcome.compared and outcome.status is not Status.ERROR
    if not (lacks_setup_context or is_suspect) or not sample.uses_custom_op:
        return outcome
    if lacks_setup_context:
        return replace(outcome, codes=frozenset(["custom-op-grad"]), detail=_NO_FUNC_GRAD)
    if outcome.status is Status.WRONG and Trait.USERS_OWN not in sample.op.traits:
        return replace(outcome, codes=frozenset(["custom-op-zero-tangent"]), detail=_NO_FORWARD_MODE)
    return Outcome(Status.UNSUPPORTED, frozenset(["custom-op-zero-tangent"]), _NO_FORWARD_MODE)
