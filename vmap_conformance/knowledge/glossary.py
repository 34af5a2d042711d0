"""What each check, status and reason code means, in words for a reader who is new to the project.

Backticks mark code. Nothing else in these texts is markup.
"""

import re
from functools import cache

from vmap_conformance.knowledge.known_issues import LIMITATIONS, known_issues
from vmap_conformance.knowledge.refusals import REFUSALS
from vmap_conformance.results.check_names import steps_of
from vmap_conformance.results.result import Status

_AUTOGRAD = "must equal plain autograd and finite differences."
_TWICE = "must equal plain autograd applied twice, and finite differences."
_THRICE = "must equal plain autograd applied three times, and finite differences."

CHECKS = {
    "vmap": "`vmap(f)` must equal a Python loop over the batch, with its results stacked.",
    "vmap_nested": "`vmap(vmap(f))` must equal two nested loops.",
    "vmap_empty": "On a batch of size 0, `vmap(f)` must give the shape and dtype of a loop.",
    "vmap_inplace": "The op's in-place variant under `vmap` must return what a loop returns, and "
    "leave the same values in its input. Writing a batch into an unbatched tensor must raise.",
    "vmap_random": 'A random op must obey `randomness`: "error" raises, "same" gives all lanes '
    'one draw, and "different" gives independent draws from the right distribution.',
    "vmap_errors": "A call that is invalid in a loop, such as one with a wrong rank, size or dim, "
    "must also raise under `vmap`.",
    "vmap_dtypes": "With mixed dtypes, 0-d operands or autocast, `vmap(f)` must promote types as "
    "a loop does, and raise where it does.",
    "vmap_values": "One lane holds NaN, an infinity, a huge value or an index out of range. "
    "`vmap(f)` must still equal a loop, and raise where it does.",
    "vmap_strides": "With lanes that are transposed, channels-last or expanded, `vmap(f)` must "
    "equal a loop, and a `view` of the result must work where it does in the loop.",
    "vmap_autocast": "`vmap(f)` must equal a loop when `f` runs under bfloat16 autocast, with "
    "float32 arguments and with the first one already in bfloat16.",
    "grad": f"`grad(f)`, the gradient in reverse mode, {_AUTOGRAD}",
    "jvp": f"`jvp(f)`, a directional derivative in forward mode, {_AUTOGRAD}",
    "jacrev": f"`jacrev(f)`, the Jacobian in reverse mode, {_AUTOGRAD}",
    "jacfwd": f"`jacfwd(f)`, the Jacobian in forward mode, {_AUTOGRAD}",
    "vmap_grad": "`vmap(grad(f))`, or per-sample gradients, must equal a loop of plain autograd.",
    "vmap_jvp": "`vmap(jvp(f))` must equal a loop of directional derivatives by plain autograd.",
    "grad_vmap": "`grad(vmap(f))` must equal plain autograd through a loop.",
    "vmap_jvp_inplace": "`vmap(jvp(f))` of the in-place variant must equal a loop of directional "
    "derivatives, also when the lanes share the primal or the tangent.",
    "backward_vmap_grad": "`backward()` through per-sample gradients, as in MAML, must equal plain "
    "autograd through a loop of gradients, and finite differences.",
    "vmap_grad_autocast": "`vmap(grad(f))` must equal a loop of plain autograd when `f` runs "
    "under bfloat16 autocast, as in mixed-precision training.",
    "grads_batched": "`torch.autograd.grad(is_grads_batched=True)`, which `vectorize=True` uses, "
    "must equal a loop over the cotangents, at first and second order.",
    "hessian": f"`hessian(f)`, forward mode over reverse mode, {_TWICE}",
    "jacfwd_jacfwd": f"`jacfwd(jacfwd(f))`, forward mode over forward mode, {_TWICE}",
    "jacrev_jacfwd": f"`jacrev(jacfwd(f))`, reverse mode over forward mode, {_TWICE}",
    "jacrev_jacrev": f"`jacrev(jacrev(f))`, reverse mode over reverse mode, {_TWICE}",
    "jvp_grad": f"`jvp(grad(f))`, a Hessian-vector product with no vmap in it, {_TWICE}",
    "grad_grad_grad": f"`grad(grad(grad(f)))`, a third derivative, {_THRICE}",
    "grad_jvp_grad": f"`grad(jvp(grad(f)))`, a third derivative in mixed modes, {_THRICE}",
    "jvp_jvp_jvp": f"`jvp(jvp(jvp(f)))`, a third derivative in forward mode, {_THRICE}",
}

STATUSES = {
    Status.CRASH: "The process died or ran out of memory.",
    Status.TIMEOUT: "The process was killed at the time limit.",
    Status.WRONG: "Some call silently gives another result than the reference.",
    Status.ACCEPTS: "Some invalid call returns a result where the reference raises.",
    Status.ERROR: "Some call raises by accident where the reference works.",
    Status.UNSUPPORTED: "Some call is refused on purpose, with an error that says so.",
    Status.FALLBACK: "The result is right but slow: torch has no batching rule, and loops.",
    Status.PASS: "Every call that was compared agreed with the reference.",
    Status.UNTESTED: "Nothing could be compared, usually because the check does not apply.",
}

# A refusal or a limitation is explained by its entry among the known issues.
REASONS = {
    Status.CRASH: {
        "out-of-memory": "The transform ran out of memory, and the reference did not.",
    },
    Status.WRONG: {
        "values": "The values differ by more than rounding explains.",
        "nan": "One side has NaN or an infinity where the other does not.",
        "shape": "The result has another shape.",
        "dtype": "The result has another dtype.",
        "structure": "The outputs differ in number or nesting.",
        "distribution": "The lanes are not independent draws from the loop's distribution.",
        "device-kernel": "Even without a transform, the kernel that is named beside this code "
        "gives another result on the device than on the CPU.",
        "derivative": "The derivative contradicts finite differences. Plain autograd is wrong too.",
        "derivative-nan": "The derivative is NaN or infinite where finite differences find a "
        "number. Plain autograd is wrong too.",
    },
    Status.ACCEPTS: {
        "rank": "An argument had an invalid number of dims.",
        "size": "The sizes of the arguments did not fit together.",
        "dim": "A `dim` was out of range.",
        "dtype": "An argument had a dtype that the op rejects.",
        "listed": "The call is one that the op's OpInfo lists among its `error_inputs`.",
        "values": "One lane held a value that the op rejects, such as an index out of range.",
        "autocast": "The loop rejects the call under autocast.",
        "unbatched-self": "Several lanes were written in place into one unbatched tensor.",
        "randomness": 'The op drew random numbers under `randomness="error"`.',
    },
    Status.PASS: {"trivial": "All that was compared was empty, constant or zero."},
    Status.UNTESTED: {
        "no-tensor-input": "The op takes no tensor, so there is nothing to transform.",
        "not-differentiable": "No output has a derivative with respect to an input.",
        "not-random": "The op draws no random numbers.",
        "no-inplace-variant": "The op has no in-place variant.",
        "no-invalid-input": "No call was found that the plain op rejects.",
        "no-values-to-change": "No input has values that a special one could replace.",
        "addresses-storage": "The op reads raw storage, so other strides are another input.",
        "undefined-on-samples": "torch leaves the derivative undefined on this op's samples.",
        "nothing-comparable": "No call gave a result that the reference could judge.",
        "fails-eagerly": "Every sample raises even without a transform.",
        "other-devices-only": "The op does not run on this device.",
        "spoils-the-device": "Even without a transform, its samples leave the device unusable.",
        "other-dtypes-only": "The op does not support this dtype.",
        "float32-only": "Autocast is checked on float32 arguments only.",
        "one-backward-pass-only": "The op has a backward hook. Forward mode does not run that, and "
        "it has no one meaning in a higher derivative.",
        "no-samples": "The op has no sample calls.",
        "too-large": "Every sample is over the size limit.",
        "random-when-traced": "The op draws random numbers, which tracing would change.",
    },
}

EXCUSES = {
    "needless-guard": "vmap guards against a draw or a write that this call does not make.",
    "tensor-for-number": "The harness passed a 0-d tensor where the op reads a Python number, "
    "which a batch is not.",
    "same-write": "Every lane writes the same values, so sharing the tensor does no harm.",
    "no-definite-shape": "The shape depends on the data, and a batch of no lanes has none.",
    "own-lane-overflow": "In the lane with the special value, the loop overflows or that value "
    "drowns the entry.",
    "no-derivative-here": "The function has no derivative at some entry, and the NaN or the error "
    "comes from there.",
    "kink-inside": "An op inside the function is at a kink, where the chain rule does not hold.",
    "no-grad-in-forward-mode": "`no_grad` stops reverse mode only, so a mix of both modes has no "
    "one right value.",
    "undefined": "A made-up input writes twice to one index, reads out of bounds or has no "
    "Cholesky factor.",
    "depends-on-strides": "The eager op gives the same entry, or also raises, for a lane with "
    "these strides.",
    # These mark the cases in which an oracle could not decide, or was missing.
    "not-smooth": "Finite differences did not converge for some entry, as happens at a kink.",
    "ill-conditioned": "Rounding alone moves some entry by as much as its size.",
    "reference-is-wrong": "A better oracle contradicts the reference, and judged instead.",
    "reference-raises": "The loop or plain autograd raises.",
    "reference-crashes": "The loop kills its process on this derived sample.",
    "would-assert": "The CPU rejects these values, so the accelerator was not given them.",
    "loop-accepts": "The call was meant to be invalid, but the loop accepts it.",
    "no-output": "The op returns no tensor.",
    "zero-tangent": "torch gives a custom op a tangent of zero, so a right zero shows nothing.",
    "all-nan": "Both sides are NaN in every entry.",
    "differences-off": "Plain autograd is the truth: the gradient is not meant to be the "
    "derivative, or the sample is at the end of its dtype's range.",
    "no-finite-differences": "The op raises beside its input.",
    "no-graph": "`torch.compile` found nothing to compile.",
    "lost-pin": "This release or dtype lacks a pinned sample.",
}

TERMS = {
    "batch_rules": "A Python package that comes with vmap-conformance. It registers the batching "
    "rules and derivative formulas that torch lacks or gets wrong, without rebuilding torch. "
    "Run your code inside `with batch_rules.enabled():` to use them.",
    "stock torch": "torch as it is released, without `batch_rules`.",
    "fault": "A result of `crash`, `timeout`, `wrong`, `accepts` or `error`. A result has the "
    "worst status among all the calls tried, so one bad call makes a fault.",
    "ordinary call": "A call with everyday arguments. If one can meet a fault, read the finding "
    "before you use the op.",
    "corner case": "A fault that needs an unusual call, such as a 0-d tensor, an empty batch or "
    "`dim=()`.",
    "reference": "What a transform must equal: a Python loop in place of `vmap`, and plain "
    "autograd or finite differences in place of a derivative.",
    "lane": "One element of a batch. Every lane is given different data.",
    "extended": "An op whose name ends in `.extended` is the function of that name, with further "
    "calls that torch's own samples lack. Read both rows.",
    "finding": "A root cause: one mistake in torch, which may show in many ops and checks.",
    "test op": "An op that exists only in torch's own tests, to exercise `autograd.Function` or "
    "`torch.library`. No program calls it, and some are faulty on purpose.",
}

# What users call the checks.
_CHECK_OF = {
    "per-sample gradient": "vmap_grad",
    "per-sample gradients": "vmap_grad",
    "per-example gradient": "vmap_grad",
    "per-sample grad": "vmap_grad",
    "jacobian": "jacrev",
    "vjp": "grad",
    "forward mode": "jvp",
    "hvp": "jvp_grad",
    "hessian-vector product": "jvp_grad",
    "maml": "backward_vmap_grad",
    "ensemble": "grad_vmap",
    "is_grads_batched": "grads_batched",
}

FALLBACK_WARNING = (
    "This warning is about speed: vmap has no batching rule for the op, and calls it once for each "
    "element of the batch. `torch.library.register_vmap` gives a custom op a rule."
)
NO_TRANSFORM = (
    "This traceback shows no transform. What follows holds only if your program has used one."
)


def about_check(name: str) -> str:
    if name in CHECKS:
        return CHECKS[name]
    steps = steps_of(name)
    call = "(".join([*steps, "f"]) + ")" * len(steps)
    return f"`{call}` must equal the same computation done with loops and plain autograd."


@cache
def words() -> dict[str, list[str]]:
    """Every meaning that the reports give a word: a check, a status, a reason code or a term."""
    statuses = {str(status): text for status, text in STATUSES.items()}
    kinds = {"a check": CHECKS, "a status": statuses, "a term": TERMS, "an excuse": EXCUSES}
    kinds |= {f"a reason for `{status}`": codes for status, codes in REASONS.items()}
    kinds[f"a reason for `{Status.UNSUPPORTED}`"] = {each.id: each.advice for each in REFUSALS}
    found: dict[str, list[str]] = {}
    for kind, texts in kinds.items():
        for word, text in texts.items():
            found.setdefault(word, []).append(f"{word} is {kind}. {text}")
    return found | {phrase: found[check] for phrase, check in _CHECK_OF.items()}


def about_word(word: str) -> list[str]:
    word = re.sub(r"^(torch\.)?(func\.)?|^functorch\.", "", word.lower())
    as_stack = "_".join(re.findall(r"[a-z]{2,}", word)) if "(" in word else word
    spellings = (as_stack, word.removesuffix("s"), word.replace("per sample", "per-sample"))
    return next((words()[each] for each in spellings if each in words()), [])


def about_reason(status: Status, code: str) -> str:
    """Empty for a code that this version does not know, as in a file that a newer one wrote."""
    if known := REASONS.get(status, {}).get(code.lower()):
        return known
    if status is Status.UNSUPPORTED or code.lower() in LIMITATIONS:
        issue = known_issues().by_id.get(code.lower())
        return issue.summary if issue else ""
    if status is Status.WRONG and code.startswith("aten::"):
        return "This kernel of the device is at fault, and not its batching rule."
    if status is Status.FALLBACK:
        return "This overload has no batching rule, so vmap calls it once for each lane."
    return "The type of the exception that was raised." if status is Status.ERROR else ""
