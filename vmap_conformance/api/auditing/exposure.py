"""Which known faults a call could trigger, given its transforms and its arguments."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from vmap_conformance._torch.levels import active_levels, unwrapped
from vmap_conformance._torch.pytree import tensors_in
from vmap_conformance.api.auditing.conditions import OpCall, could_trigger
from vmap_conformance.diagnose.recorded_faults import installed_target, recorded, recorded_name
from vmap_conformance.results.check_names import steps_of
from vmap_conformance.results.result import Status, Verdict

_REVERSE, _FORWARD = "reverse", "forward"
_AS_LEVELS = {
    **dict.fromkeys(["grad", "vjp", "jacrev", "backward"], (_REVERSE,)),
    **dict.fromkeys(["jvp", "jacfwd"], (_FORWARD,)),
    "hessian": (_FORWARD, _REVERSE),
}
_AS_STACKS = {"vmap_nested": "vmap_vmap", "vmap_jvp_inplace": "vmap_jvp"}
_OF_ONE_VMAP = ("empty", "inplace", "random", "errors", "dtypes", "values", "strides")


def possible_faults(
    function: str, args: Sequence[Any], kwargs: dict[str, Any], raised: bool, with_rules: bool
) -> dict[Status, set[str]]:
    """The checks that have such a fault, by status.

    If the call raised, only errors count. If it returned, only wrong results and crashes do.
    """
    verdicts = recorded(function, installed_target(with_rules))
    faults = [
        (key.check, verdict)
        for key, verdict in verdicts.items()
        if verdict.status in ((Status.ERROR,) if raised else (Status.WRONG, Status.CRASH))
    ]
    found: dict[Status, set[str]] = defaultdict(set)
    if faults:
        call = _op_call(function, args, kwargs)
        for check, verdict in faults:
            if _has_transforms_of(check, call) and _arguments_fit(check, verdict, call, raised):
                found[verdict.status].add(check)
    return found


def _op_call(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> OpCall:
    levels = active_levels()
    tensors = tensors_in((args, kwargs))
    operands = [unwrapped(tensor, levels) for tensor in tensors]
    is_tracked = any(operand.is_tracked for operand in operands)
    sizes = {n: 0 if not x.values.numel() else 1 for x in operands for n in x.batch_dims}
    stack = [
        "vmap" if kind == "vmap" else _AS_LEVELS[kind][0]
        for number, kind in levels
        if number in sizes or (is_tracked and kind in _AS_LEVELS)
    ]
    kinds = [level.kind for level in levels]
    return OpCall(
        name=recorded_name(function),
        args=args,
        kwargs=kwargs,
        tensors=tensors,
        batched=[bool(operand.batch_dims) for operand in operands],
        stack=stack,
        may_batch_cotangents="vjp" in kinds or "vmap" in kinds,
        has_no_lanes=0 in sizes.values() and all(tensor.numel() for tensor in tensors),
        is_in_place=function.endswith("_") and not function.endswith("__"),
    )


def _has_transforms_of(check: str, call: OpCall) -> bool:
    is_special = check.removeprefix("vmap_") in _OF_ONE_VMAP
    steps = steps_of("vmap" if is_special else _AS_STACKS.get(check, check))
    if "jacrev" in steps and not call.may_batch_cotangents:
        return False
    return _is_subsequence((x for step in steps for x in _AS_LEVELS.get(step, [step])), call.stack)


def _is_subsequence(wanted: Iterable[str], stack: Sequence[str]) -> bool:
    remaining = iter(stack)
    return all(level in remaining for level in wanted)


def _arguments_fit(check: str, verdict: Verdict, call: OpCall, raised: bool) -> bool:
    if verdict.reason == "unbatched-output":  # a fault of vmap itself, not of this op
        return False
    if check == "vmap_empty":
        return call.has_no_lanes
    if check.endswith("_inplace"):
        return call.is_in_place or (call.name.endswith("batch_norm") and any(call.batched[1:]))
    if verdict.reason == "dtype":
        return _may_promote(call, check)
    if check == "vmap_values":
        return False  # it needs infinite or huge values, and values are not looked at
    return raised or could_trigger(call, check)


def _may_promote(call: OpCall, check: str) -> bool:
    if check == "vmap_dtypes":
        dtypes = {tensor.dtype for tensor in call.tensors if tensor.dtype is not torch.bool}
        return len(dtypes) > 1 or torch.is_autocast_enabled(call.tensors[0].device.type)
    # The tangent of a narrow 0-d tensor beside a Python float is float64. It loses nothing.
    return False
