"""Reads a pasted warning or error for the names and the refusals that it speaks of."""

import re
from collections.abc import Iterator

# Where torch's messages name an op, the surest first. The page applies these too: keep them valid
# in JavaScript.
NAME_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<![\w:])(?!(?:at|c10|std|torch)::)(\w+::\w+(?:\.\w+)?)",
        r"\b((?:torch\.ops\.)?aten\.\w+(?:\.\w+)?)",
        r"(?:forward AD with|derivative for|The function) '?(\w+)",
        r"vmap: (\w+)\(self",
        r"\b([a-z0-9]+Backward\d+)",
        # The exception's class is no name, though it is a reason code.
        r"(?:vmap-ing|vmap over|Error:|^) ?(?![\w.]*Error:)((?:\w+\.)*\w+)(?:\(\))?[:,]",
        r"\b((?:torch|F|nn|_VF)(?:\.\w+)+)",
    )
]
# A part of each message with which torch refuses on purpose, by the reason code that it gets.
_REFUSALS = {
    "no-rule": "Batching rule not implemented for|does not have vmap support"
    "|does not yet have a batching rule",
    "data-dependent": r"data-dependent|dynamic shape|calling \.item\(\)|differently shaped Tensor"
    "|explicit positive num_classes|vmap over torch.allclose",
    "no-forward-ad": "Trying to use forward AD with|must implement the jvp function"
    "|jvp is not implemented",
    "no-derivative": "derivative for .* is not implemented|is not differentiable with respect to"
    "|no autograd formula was registered|marked with @once_differentiable",
    "randomness": "randomness error mode|different inplace randomness|same randomness"
    "|random operations inside of vmap",
    "no-setup-context": "must override the setup_context",
    "non-tensor-output": "must only return Tensors",
    "not-implemented": r"\bNYI: .*\bvmap",
    "shared-running-stats": "Batch norm got a batched tensor as input while the running_mean",
    "shared-write": "is not possible because there exists a Tensor",
    # No op of the sweep meets these two.
    "saved-tensor-hooks": "don't yet support saved tensor hooks",
    "plain-autograd": r"attempting to call Tensor.requires_grad_|backward\(\) called inside",
}


def unwrapped(text: str) -> str:
    """On one line, without the colours of a terminal."""
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())


def names_in(text: str) -> Iterator[list[str]]:
    """Candidates in groups, of which the first with a known name should count."""
    for pattern in NAME_PATTERNS:
        yield list(dict.fromkeys(pattern.findall(text)))


def is_fallback_warning(text: str) -> bool:
    return "not yet implemented the batching rule" in text.lower()


def refusals_in(text: str) -> list[str]:
    return [code for code, part in _REFUSALS.items() if re.search(part, text, re.IGNORECASE)]
