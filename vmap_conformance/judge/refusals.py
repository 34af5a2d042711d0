"""Tells a refusal that torch makes on purpose from an accident."""

import dis
import re
import traceback

from vmap_conformance._torch.compiler import is_from_dynamo, is_graph_break

# Each is how one of torch's messages begins. The first that matches gives the reason code.
_REFUSALS = {
    "no-forward-ad": r"Trying to use forward AD with|You must implement the jvp function"
    r"|[^\n]*(jvp is not implemented|forward.mode (AD|automatic diff))",
    "no-derivative": r"(the )?derivative for \S+.* is not implemented"
    r"|The function '\w+' is not differentiable with respect to"
    r"|Trying to backward through \S+ but no autograd formula was registered"
    r"|trying to differentiate twice a function that was marked with @once_differentiable"
    r"|You must implement either the backward or vjp"
    r"|FlexAttention does not support backward"
    r"|torch.compile with aot_autograd does not currently support double backward",
    "data-dependent": r"vmap: .*(data-dependent|dynamic shape|calling \.item\(\)|tensor\.item\(\)"
    r"|differently shaped Tensor)|Operator is data-dependent and cannot be vmapped"
    r"|When vmap-ing torch.nn.functional.one_hot|vmap over torch.allclose"
    r"|repeat_interleave: vmapping over the `repeats` tensor requires",
    "randomness": r"[Vv]map.*(randomness error mode|same randomness|different inplace randomness"
    r"|random operations inside of vmap)",
    "no-rule": r"Batching rule not implemented for|You tried to vmap over \S+ but it does not have"
    r"|(Error: )?\S+ requires special handling, and does not yet have a batching rule",
    "no-setup-context": r"In order to use an autograd.Function with functorch transforms",
    "non-tensor-output": r"vmap\(.*must only return Tensors",
    "not-implemented": r"NYI\b|vmap: .*(not (yet )?(supported|implemented)|do not (yet )?support)",
}
# Refusals only where the function writes to a tensor that the lanes share. Elsewhere these mean
# that a composite op works in place by accident.
_RUNNING_STATISTICS = r"Batch norm got a batched tensor as input while the running_mean"
_REFUSED_WRITES = {
    "shared-running-stats": _RUNNING_STATISTICS,
    "shared-write": r"vmap: .*is not possible because there exists a Tensor",
}
_NO_DRAWS = "vmap: called random operation while in randomness error mode"
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc|out of memory")
_MAY_REFUSE = ("torch", "functorch")
_SIGNED_BY_RULES = "(refused by batch_rules)"
_RAISE_FOR_THEIR_CALLER = ("_check", "_check_with", "_check_value", "_check_not_implemented")


def refusal_code(error: BaseException, shares_a_written_tensor: bool = False) -> str | None:
    if is_from_dynamo(error):  # it wraps what the traced code raised
        cause = error.__cause__ or error.__context__
        code = cause and refusal_code(cause, shares_a_written_tensor)
        return code or ("graph-break" if is_graph_break(error) else None)
    if not _comes_from_torch(error):
        return None
    known = _REFUSALS | _REFUSED_WRITES if shares_a_written_tensor else _REFUSALS
    return next((code for code, start in known.items() if re.match(start, str(error), re.S)), None)


def _comes_from_torch(error: BaseException) -> bool:
    """Whether C++ or torch's own Python raised it. A user's `raise` is an accident."""
    if not isinstance(error, RuntimeError | ValueError) or error.__traceback__ is None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return True
    raiser = next(f for f in frames[::-1] if f.f_code.co_name not in _RAISE_FOR_THEIR_CALLER)
    package = raiser.f_globals.get("__name__", "").partition(".")[0]
    return package in _MAY_REFUSE or (package == "batch_rules" and _SIGNED_BY_RULES in str(error))


def is_needless_guard(error: Exception, draws: bool, shares_a_written_tensor: bool) -> bool:
    """vmap guarding against a draw or a write that, with these arguments, does not happen."""
    if str(error).startswith(_NO_DRAWS):  # a rule for a random op says this in torch's place
        return not draws
    if not _comes_from_torch(error):
        return False
    return bool(re.match(_RUNNING_STATISTICS, str(error))) and not shares_a_written_tensor


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
