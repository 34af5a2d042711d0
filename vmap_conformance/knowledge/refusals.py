"""The errors that torch raises on purpose, each with its reason code and a workaround."""

import re

from vmap_conformance.knowledge.issue import OUR_VMAP, THE_RULES, Obstacle


class Refusal(Obstacle, kw_only=True):
    # Torch's messages as regular expressions, {how it begins: the key phrase that follows}.
    # A raised error must match both. For pasted text, which may be cut, the phrase is enough.
    messages: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)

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
        workaround="Write the op out with other ones. Reverse mode, such as `jacrev(jacrev(f))` "
        "for a Hessian, will also do if `lookup` shows no fault of the op under that.",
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
        workaround="Use `torch.where` and masks of a fixed shape. Keep values as tensors: call "
        "`torch.sin` and `torch.stack`, not `math.sin` and `torch.tensor([...])`.",
        with_rules=OUR_VMAP,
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
        workaround='Pass `randomness="different"` or `"same"` to `vmap`, or call `.eval()` to turn '
        'dropout off. `jacfwd` is right only with `"same"`, since its lanes are one call.',
        messages={
            "[Vv]map.*": "randomness error mode|same randomness|different inplace randomness"
            "|random operations inside of vmap"
        },
    ),
    Refusal(
        id="no-rule",
        summary="There is no batching rule, and torch's fallback loop cannot run this op.",
        workaround="Loop over the batch around that call, or write it with other ops.",
        with_rules=OUR_VMAP,
        messages={
            "": "Batching rule not implemented for",
            r"You tried to vmap over \S+ but it ": "does not have vmap support",
            r"(Error: )?\S+ requires special handling, and ": "does not yet have a batching rule",
        },
    ),
    Refusal(
        id="no-setup-context",
        summary="The `autograd.Function` has no `setup_context`, which `torch.func` needs.",
        workaround="If the Function is torch's own, remove the backward hook or checkpoint that "
        "calls it. If it is yours, give it a `setup_context` staticmethod, and take "
        "`ctx` out of its `forward`; vmap also needs a `vmap` staticmethod, or for torch code "
        "`generate_vmap_rule = True`.",
        with_rules="If it is torch code, `with batch_rules.enabled():` runs it unchanged.",
        messages={"In order to use an autograd.Function .*": "must override the setup_context"},
    ),
    Refusal(
        id="non-tensor-output",
        summary="The op returns something other than tensors.",
        workaround="Return tensors only, or give the other outputs `None` in `out_dims`.",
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
        workaround="Use it in eval mode, or give each lane its own statistics.",
        messages={"": "Batch norm got a batched tensor as input while the running_mean"},
    ),
    Refusal(
        id="shared-write",
        summary="The function writes a batch in place into a tensor that the lanes share.",
        workaround="Use the out-of-place op, or make the tensor by `new_zeros` of a batched one.",
        with_rules=OUR_VMAP,
        messages={"vmap: .*": "is not possible because there exists a Tensor"},
    ),
    Refusal(
        id="captured-write",
        summary="Under a derivative, the function writes in place to a captured tensor.",
        workaround="Pass that tensor in as an argument, and a module's buffers with "
        "`functional_call`; if it is a batch norm's running statistics, `eval()` also helps.",
        messages={"During a grad .*": "would mutate a captured Tensor"},
    ),
    Refusal(
        id="saved-tensor-hooks",
        summary="`grad` refuses saved-tensor hooks, which checkpointing and `save_on_cpu` use.",
        workaround="Call the function directly, with no checkpoint or hook around it; vmap's "
        "`chunk_size` also saves memory.",
        with_rules=THE_RULES,
        messages={".*": "don't yet support saved tensor hooks"},
    ),
    Refusal(
        id="plain-autograd",
        summary="Plain autograd cannot be used inside a transform.",
        workaround="Take the derivative with `torch.func.grad` or `vjp`, in place of "
        "`requires_grad_` and `backward`.",
        with_rules="Or run it inside `with batch_rules.enabled():`, and call `batch_rules.vmap` in "
        "place of any `torch.vmap`.",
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
        with_rules=THE_RULES,
    ),
)
