"""The errors that torch raises on purpose, each with its reason code and a workaround."""

import re

from vmap_conformance.knowledge.issue import KnownIssue


class Refusal(KnownIssue, kw_only=True):
    # Torch's messages as regular expressions, {how it begins: the key phrase that follows}.
    # A raised error must match both. For pasted text, which may be cut, the phrase is enough.
    messages: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    # What the author of an autograd.Function can do, if the refusal is of that Function.
    fix_in_function: str = ""

    def is_message(self, message: str) -> bool:
        patterns = (f"(?:{start})(?:{phrase})" for start, phrase in self.messages.items())
        return any(re.match(pattern, message, re.DOTALL) for pattern in patterns)

    def is_quoted_in(self, text: str) -> bool:
        return any(re.search(phrase, text, re.IGNORECASE) for phrase in self.messages.values())


# If a message fits several, the first one counts.
REFUSALS = (
    Refusal(
        id="no-forward-ad",
        summary="The op, or its backward, has no formula for forward mode.",
        workaround="Use reverse mode, such as `jacrev(jacrev(f))` for a Hessian.",
        fix_in_function="Give the autograd.Function a `jvp` staticmethod.",
        messages={
            "": "Trying to use forward AD with",
            "You ": "must implement the jvp function",
            r"[^\n]*": "jvp is not implemented|forward.mode (AD|automatic diff)",
        },
    ),
    Refusal(
        id="no-derivative",
        summary="The op, or its backward, has no formula for this derivative.",
        workaround="Write the op out with differentiable ones.",
        messages={
            "": "You must implement either the backward or vjp"
            "|FlexAttention does not support backward"
            "|torch.compile with aot_autograd does not currently support double backward",
            "(the )?": r"derivative for \S.* is not implemented",
            r"The function '\w+' ": "is not differentiable with respect to",
            r"Trying to backward through \S+ but ": "no autograd formula was registered",
            "trying to differentiate twice .*": "marked with @once_differentiable",
        },
    ),
    Refusal(
        id="data-dependent",
        summary="The output's shape or the control flow depends on a tensor's values.",
        workaround="Use `torch.where` and masks of a fixed shape; for `if` and `.item()`, "
        "use `batch_rules.vmap`.",
        messages={
            "": r"vmap: .*tensor\.item\(\)|vmap over torch.allclose"
            "|Operator is data-dependent and cannot be vmapped"
            "|repeat_interleave: vmapping over the `repeats` tensor requires",
            "vmap: .*": r"data-dependent|dynamic shape|calling \.item\(\)"
            "|differently shaped Tensor",
            "When vmap-ing torch.nn.functional.one_hot.*": "explicit positive num_classes",
        },
    ),
    Refusal(
        id="randomness",
        summary="vmap does not support this random op under this `randomness` or batching.",
        workaround='Pass `randomness="different"` or `"same"`, and batch the tensor that is drawn.',
        messages={
            "[Vv]map.*": "randomness error mode|same randomness|different inplace randomness"
            "|random operations inside of vmap"
        },
    ),
    Refusal(
        id="no-rule",
        summary="There is no batching rule, and torch's fallback loop cannot run this op.",
        workaround="Loop over the batch around that call, or write it with other ops.",
        fix_in_function="Set `generate_vmap_rule = True` on the autograd.Function, or write its "
        "`vmap`.",
        messages={
            "": "Batching rule not implemented for",
            r"You tried to vmap over \S+ but it ": "does not have vmap support",
            r"(Error: )?\S+ requires special handling, and ": "does not yet have a batching rule",
        },
    ),
    Refusal(
        id="no-setup-context",
        summary="The `autograd.Function` has no `setup_context`, which `torch.func` needs.",
        workaround="Give the autograd.Function a `setup_context` staticmethod, and take `ctx` out "
        "of its `forward`; for vmap, also set `generate_vmap_rule = True` or write `vmap`.",
        messages={"In order to use an autograd.Function .*": "must override the setup_context"},
    ),
    Refusal(
        id="non-tensor-output",
        summary="The op returns something other than tensors.",
        workaround="Return tensors only.",
        messages={r"vmap\(.*": "must only return Tensors"},
    ),
    Refusal(
        id="not-implemented",
        summary="torch says that this case is not implemented yet.",
        workaround="Loop over the batch around that call.",
        messages={
            "": r"\bNYI\b|vmap: .*(not (yet )?(supported|implemented)|do not (yet )?support)"
        },
    ),
    Refusal(
        id="shared-running-stats",
        summary="Batch norm would update running statistics that the lanes share.",
        workaround="Call `.eval()`, use GroupNorm, or set `track_running_stats=False`, as "
        "`torch.func.replace_all_batch_norm_modules_(model)` does.",
        messages={"": "Batch norm got a batched tensor as input while the running_mean"},
    ),
    Refusal(
        id="shared-write",
        summary="The function writes a batch in place into a tensor that the lanes share.",
        workaround="Use the out-of-place op, or make the tensor by `new_zeros` of a batched one.",
        messages={"vmap: .*": "is not possible because there exists a Tensor"},
    ),
    Refusal(
        id="captured-write",
        summary="Under a derivative, the function writes in place to a captured tensor.",
        workaround="Pass the module's buffers in as an argument, with `functional_call`, or put a "
        "batch norm in `eval()` mode so that it leaves its running statistics alone.",
        messages={"During a grad .*": "would mutate a captured Tensor"},
    ),
    Refusal(
        id="saved-tensor-hooks",
        summary="Checkpointing does not work under `torch.func`.",
        workaround="Call the function directly, or for a Hugging Face model "
        "`gradient_checkpointing_disable()`; vmap's `chunk_size` also saves memory.",
        messages={".*": "don't yet support saved tensor hooks"},
    ),
    Refusal(
        id="plain-autograd",
        summary="Plain autograd cannot be used inside a transform.",
        workaround="Take the derivative with `torch.func.grad` or `vjp`, in place of "
        "`requires_grad_` and `backward`.",
        messages={".*": r"attempting to call Tensor.requires_grad_|backward\(\) called inside"},
    ),
    # The judge knows these by the exception's type, or by running the case in another form.
    Refusal(id="graph-break", summary="`torch.compile` cannot capture the function as one graph."),
    Refusal(id="does-not-compile", summary="The op does not compile even without a transform."),
    Refusal(
        id="custom-op-grad",
        summary="A limitation of PyTorch: an op with `register_autograd` cannot be differentiated "
        "by `torch.func`.",
        workaround="Wrap the op in an `autograd.Function` with `setup_context`.",
    ),
)
