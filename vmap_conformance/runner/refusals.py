"""Tells a deliberate refusal from an accident, by torch's messages."""

import re

# The first that matches gives the reason code.
_REFUSALS = {
    "no-forward-ad": r"forward AD with .* that does not support it|implement the jvp function"
    r"|forward.mode (AD|automatic diff)|jvp is not implemented",
    "no-derivative": r"derivative for .* is not implemented|not differentiable with respect to"
    r"|no autograd formula was registered|marked with @once_differentiable"
    r"|implement either the backward or vjp",
    "data-dependent": r"data-dependent|dynamic shape|calling \.item\(\)|tensor\.item\(\)"
    r"|differently shaped Tensor|explicit positive num_classes|vmap over torch.allclose",
    "randomness": r"randomness error mode|same randomness|different inplace randomness"
    r"|random operations inside of vmap",
    "no-rule": r"Batching rule not implemented for|does not have vmap support"
    r"|does not yet have a batching rule",
    "no-setup-context": r"must override the setup_context",
    "non-tensor-output": r"must only return Tensors",
    "not-implemented": r"\bNYI\b"
    r"|vmap: .*(not (yet )?(supported|implemented)|do not (yet )?support)",
}
_PATTERNS = {code: re.compile(pattern, re.DOTALL) for code, pattern in _REFUSALS.items()}
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|std::bad_alloc|out of memory")


def refusal_code(error: Exception) -> str | None:
    message = str(error)
    return next((code for code, pattern in _PATTERNS.items() if pattern.search(message)), None)


def is_precaution(error: Exception, draws: bool) -> bool:
    """vmap guarding against a write or a draw that, with these values, would not have happened."""
    message = str(error)
    is_needless_draw = "randomness error mode" in message and not draws
    return is_needless_draw or "running_var, which will be updated in place" in message


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
