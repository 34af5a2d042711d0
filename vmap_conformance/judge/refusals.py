"""Tells a refusal that torch makes on purpose from an accident."""

import dis
import re
import traceback

from vmap_conformance._torch.compiler import is_from_dynamo, is_graph_break
from vmap_conformance.knowledge.refusals import REFUSALS

# These are refusals only if the function writes to a tensor that the lanes share. Otherwise they
# mean that a composite op works in place by accident.
_SHARED_WRITES = {"shared-running-stats", "shared-write", "captured-write"}
# These are mistakes in the function under test, so they count as its errors.
_MISUSES = {"saved-tensor-hooks", "plain-autograd"}
_NO_DRAWS = "vmap: called random operation while in randomness error mode"
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc|out of memory")
_MAY_REFUSE = ("torch", "functorch")
_SIGNED_BY_RULES = "(refused by batch_rules)"
_RAISE_FOR_THEIR_CALLER = ("_check", "_check_with", "_check_value", "_check_not_implemented")


def refusal_code(error: BaseException, shares_a_written_tensor: bool = False) -> str | None:
    """The reason code of the refusal, or None if the error is an accident."""
    if is_from_dynamo(error):  # it wraps what the traced code raised
        cause = error.__cause__ or error.__context__
        code = cause and refusal_code(cause, shares_a_written_tensor)
        return code or ("graph-break" if is_graph_break(error) else None)
    if not _comes_from_torch(error):
        return None
    ignored = _MISUSES if shares_a_written_tensor else _MISUSES | _SHARED_WRITES
    return next((r.id for r in REFUSALS if r.id not in ignored and r.is_message(str(error))), None)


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
    """Whether vmap refused a random draw or an in-place write that this call does not make."""
    if str(error).startswith(_NO_DRAWS):  # batch_rules raises this too, for its random ops
        return not draws
    if shares_a_written_tensor or not _comes_from_torch(error):
        return False
    return any(r.id == "shared-running-stats" and r.is_message(str(error)) for r in REFUSALS)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
