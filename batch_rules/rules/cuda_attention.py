"""The backward passes of CUDA's fused attention. They have met stand-in kernels, but no GPU."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import has_lanes, is_shared
from batch_rules.lanes import all_at_once, as_samples, on_batches
from batch_rules.registry import decomposes, overload
from batch_rules.shapes import eager

_WITH_SAMPLES = {"grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp", "attn_bias"}
_BIAS_ALIGNMENT = 16  # entries, which suits every dtype


def _with_aligned_rows(bias: Tensor) -> Tensor:
    """torch pads the rows of a bias for the kernel, and a copy made in folding loses that."""
    if all(stride % (_BIAS_ALIGNMENT // bias.itemsize) == 0 for stride in bias.stride()[:-1]):
        return bias
    width = bias.shape[-1]
    return F.pad(bias, (0, -width % _BIAS_ALIGNMENT))[..., :width]


def attention_backward(name: str) -> None:
    op = eager(name)
    names = [argument.name for argument in internals.arguments_of(overload(name))]
    folded = [each for each in names if each in _WITH_SAMPLES]

    def can_fold(*args: Any) -> bool:
        """Dropout is drawn again from the seed, so the call must be shaped as the forward one was.

        torch's forward rule folds the lanes whenever it has any.
        """
        call = dict(zip(names, args))
        if call["dropout_p"] and is_shared(call["out"]):
            return False
        bias = call.get("attn_bias")
        is_dense = call["query"].dim() == 4 and not call["query"].is_nested
        has_samples = bias is None or (bias.dim() == 4 and len(bias) == len(call["query"]))
        return (
            is_dense and has_samples and not has_lanes(*(call[n] for n in names if n not in folded))
        )

    @decomposes(name, when=can_fold, skips_probe=can_fold)
    def rule(*args: Any) -> Any:
        call = dict(zip(names, args))

        def kernel(*tensors: Tensor) -> Any:
            own = call | dict(zip(folded, tensors))
            if own.get("attn_bias") is not None:
                own["attn_bias"] = _with_aligned_rows(own["attn_bias"])
            return op(*own.values())

        strategy: Callable[..., Any] = all_at_once if call["dropout_p"] else as_samples
        tensors = [call[each] for each in folded]
        grads = on_batches(lambda *batches: strategy(kernel, *batches), tensors)
        if grads is not None:
            return grads
        with internals.below_this_level():
            return op(*args)


for _kind in ("flash", "efficient", "cudnn"):
    attention_backward(f"aten::_scaled_dot_product_{_kind}_attention_backward")
