"""Faults that are not the op's, as a second run of the case in another form shows."""

from collections.abc import Callable
from dataclasses import replace

from vmap_conformance.checks.case import Case, Promise, Trial
from vmap_conformance.errors import one_line
from vmap_conformance.judge.answer import ask_transform
from vmap_conformance.judge.compare import entries
from vmap_conformance.judge.ruling import Ruling, no_verdict, shortfall
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.tensors import largest
from vmap_conformance.results.result import Status
from vmap_conformance.transforms.forms import NoGraphRan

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
_NO_COMPILE = "the op does not compile even without a transform"
_FAR_LARGER = 100
CODES = frozenset(["custom-op-grad", "custom-op-zero-tangent", "unbatched-output"])


def attribute(ruling: Ruling, trial: Trial, retry: Callable[[Case], Ruling]) -> Ruling:
    """The ruling, named as PyTorch's limitation if it is one."""
    case = trial.case
    if ruling.status.is_fault and any(layout.out_dim for layout in case.layouts):
        # No rule ever sees out_dims, so what goes away with it is vmap's own doing.
        in_front = tuple(replace(layout, out_dim=0) for layout in case.layouts)
        if not retry(replace(case, layouts=in_front)).status.is_fault:
            return _named(ruling, case, "unbatched-output", _UNBATCHED_OUTPUT)
    if ruling.status is Status.WRONG and _is_the_loop_wrong(ruling, trial, retry):
        return no_verdict("autograd-is-wrong")
    if _may_have_aliased(ruling, trial) and not retry(replace(case, straight=True)).status.is_fault:
        return no_verdict("not-smooth")
    if ruling.status is Status.ERROR and (error := _error_of_compiling_the_bare_op(trial)):
        return shortfall(
            Status.UNSUPPORTED, "does-not-compile", f"{_NO_COMPILE}: {one_line(error)}"
        )
    if not case.sample.uses_custom_op:
        return ruling
    if "no-setup-context" in ruling.codes:
        return _named(ruling, case, "custom-op-grad", _NO_FUNC_GRAD)
    crosses_modes = trial.uses_forward_mode and trial.promise is Promise.DERIVATIVE
    if crosses_modes and ruling.status is Status.WRONG:
        return _named(ruling, case, "custom-op-zero-tangent", _NO_FORWARD_MODE)
    if trial.uses_forward_mode and ruling.status.works:
        # The loop's tangents are zero as well, and that agreement is worth nothing.
        return _named(Ruling(Status.UNSUPPORTED), case, "custom-op-zero-tangent", _NO_FORWARD_MODE)
    return ruling


def _may_have_aliased(ruling: Ruling, trial: Trial) -> bool:
    """Near a pole, the sine that bends a lane's outputs turns many times within one step.

    The derivative is then far larger than the outputs themselves.
    """
    if ruling.codes != {"derivative"} or not trial.case.layouts or trial.case.straight:
        return False
    return largest(entries(ruling.got)) > _FAR_LARGER * trial.case.output_scale > 0


def _is_the_loop_wrong(ruling: Ruling, trial: Trial, retry: Callable[[Case], Ruling]) -> bool:
    """A whole batch is too large for finite differences, so they are asked about a projection."""
    if trial.promise is not Promise.EQUALS or not trial.order or ruling.codes != {"values"}:
        return False
    projected = retry(replace(trial.case, projected=True))
    if not projected.status.works:
        return False
    if "nan-spread" in projected.excused:
        return bool(entries(ruling.got).isfinite().all() and entries(ruling.want).isnan().any())
    # Differences agreed in full there, so autograd's answer is not merely uncertain.
    return "autograd-is-wrong" in projected.excused or projected.excused == {"ill-conditioned"}


def _error_of_compiling_the_bare_op(trial: Trial) -> Exception | None:
    """None also if the trial compiles nothing, or nothing but the bare op."""
    if trial.compile_step is None or not (trial.order or trial.case.layouts):
        return None
    sample = trial.case.sample
    bare = replace(trial, steps=[trial.compile_step], inputs=sample.tensors)
    error = ask_transform(bare).error
    return None if isinstance(error, NoGraphRan) else error


def _named(ruling: Ruling, case: Case, code: str, detail: str) -> Ruling:
    if Trait.USERS_OWN in case.sample.op.traits:
        ruling = Ruling(Status.UNSUPPORTED)
    return replace(ruling, codes=frozenset([code]), detail=detail)
