"""`TransformerEncoder` in eval mode, which packs a padded batch into a nested tensor.

vmap cannot batch a nested tensor. The encoder gets a dense one instead, which carries the padding
to each attention layer and ends as zeros wherever the nested tensor would have had no entry.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batch_rules import internals
from batch_rules.registry import precedes

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
# The input whose mask this thread last called left-aligned although some lane's was not.
_let_through = threading.local()


class _Padded(Tensor):
    """Stands in for a nested tensor, and makes every result that is computed from it do so too."""

    padding: Tensor  # (samples, length): the keys that attention ignores
    dropped: Tensor  # (samples, length, 1): the entries that the nested tensor would not hold

    @classmethod
    def of(cls, x: Tensor, padding: Tensor, dropped: Tensor) -> "_Padded":
        padded = x.as_subclass(cls)
        padded.padding, padded.dropped = padding, dropped
        return padded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        source = next(x for x in internals.tree_flatten(call)[0] if isinstance(x, cls))
        with internals.as_plain_tensors():
            if func is Tensor.to_padded_tensor:
                return source.without_padding(args[1])
            if func is F.multi_head_attention_forward:
                bound = _ATTENTION.bind(*args, **call[1])
                bound.arguments["key_padding_mask"] = source.padding
                call = bound.args, bound.kwargs
            output = func(*call[0], **call[1])
            return internals.tree_map_only(
                Tensor, lambda y: cls.of(y, source.padding, source.dropped), output
            )

    def without_padding(self, fill: float) -> Tensor:
        """An encoder that needs gradients never nests, but under vmap it cannot see that."""
        if internals.is_tracked_at_any_level(self):
            return self.view_as(self)
        return self.masked_fill(self.dropped, fill)


def _is_a_padded_batch(x: Tensor, mask: Tensor, *_: Any) -> bool:
    is_transformed = internals.is_under_vmap() or bool(internals.derivative_modes())
    is_valid = x.dim() == 3 and mask.dtype is torch.bool and mask.shape == x.shape[:2]
    return (
        is_transformed and is_valid and not (isinstance(x, _Padded) or internals.is_autocast_on())
    )


def _has_padding_last(is_kept: Tensor) -> Tensor:
    return (is_kept[:, 1:] <= is_kept[:, :-1]).all()


@precedes(
    "aten::_nested_tensor_from_mask_left_aligned",
    when=_is_a_padded_batch,
    skips_probe=_is_a_padded_batch,
)
def is_left_aligned(stock: Callable[..., bool], t: Tensor, mask: Tensor) -> bool:
    """One answer must serve all lanes. If they differ it is yes, and the next rule is told so."""
    if internals.holds(lambda: ~_has_padding_last(mask)):
        return False
    is_true_of_all = internals.holds(lambda: _has_padding_last(mask))
    _let_through.input = None if is_true_of_all else weakref.ref(t)
    return True


@precedes(
    "aten::_nested_tensor_from_mask",
    when=lambda t, mask, mask_check: not mask_check and _is_a_padded_batch(t, mask),
    skips_probe=_is_a_padded_batch,
)
def as_if_nested(stock: Callable[..., Tensor], t: Tensor, mask: Tensor, mask_check: bool) -> Tensor:
    """Only for the encoder's call, which is the one without `mask_check`."""
    reference, _let_through.input = getattr(_let_through, "input", None), None
    if reference is not None and reference() is t:  # lanes that would not nest keep every entry
        padding, dropped = ~mask, ~mask & _has_padding_last(mask)
    else:  # the op only counts each sequence's entries
        padding = dropped = torch.arange(t.shape[1], device=t.device) >= mask.sum(1, keepdim=True)
    if not internals.is_tracked_at_any_level(t):
        t = t.masked_fill(dropped[..., None] & ~t.isfinite(), 0)  # 0 * nan would spread
    return _Padded.of(t, padding, dropped[..., None])
