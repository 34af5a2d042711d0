"""What to do about each of torch's deliberate refusals, and about its slow fallback."""

from vmap_conformance.knowledge.glossary import about_reason
from vmap_conformance.results.result import Status

FALLBACK_WARNING = (
    "This warning is about speed: vmap has no batching rule for the op, and calls it once for each "
    "element of the batch. `torch.library.register_vmap` gives a custom op a rule."
)
_REMEDIES = {
    "no-rule": "Loop over the batch around that call, or write it with other ops.",
    "data-dependent": "Use `torch.where` and masks of a fixed shape; for `if` and `.item()`, "
    "use `batch_rules.vmap`.",
    "no-forward-ad": "Use reverse mode, such as `jacrev(jacrev(f))` for a Hessian.",
    "no-derivative": "Write the op out with differentiable ones.",
    "randomness": 'Pass `randomness="different"` or `"same"`, and batch the tensor that is drawn.',
    "no-setup-context": "Split its `forward` into `forward` and `setup_context`.",
    "non-tensor-output": "Return tensors only.",
    "not-implemented": "Loop over the batch around that call.",
    "shared-running-stats": "Call `eval()`, or `torch.func.replace_all_batch_norm_modules_`.",
    "shared-write": "Use the out-of-place op, or make the tensor by `new_zeros` of a batched one.",
    "custom-op-grad": "Wrap it in an `autograd.Function` with `setup_context`.",
    "custom-op-zero-tangent": "Wrap it in an `autograd.Function` with `jvp`.",
    "saved-tensor-hooks": "Checkpointing does not work under `torch.func`: call the function "
    "directly, and save memory with vmap's `chunk_size`.",
    "plain-autograd": "Inside a transform, use `torch.func.grad` or `vjp` in place of autograd.",
}


def refusal(code: str) -> str:
    """Why torch refuses, and what to do."""
    return f"{about_reason(Status.UNSUPPORTED, code)} {_REMEDIES.get(code, '')}".strip() or code
