"""Rules of torch's that compute rightly, but accept invalid calls or return another dtype.

Every kernel here first probes the eager op, which is all that these need.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from batch_rules import internals
from batch_rules.registry import precedes, wraps

_PRODUCTS = "addbmm addmm addmv baddbmm bmm dot inner linalg_vecdot matmul mv tensordot vdot"
_POINTWISE = "addcdiv addcmul clamp.Tensor complex heaviside polar where.self"
_LAYERS = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input "
    "conv1d.padding conv2d.padding conv3d.padding "
    "cross_entropy_loss max_pool1d native_group_norm native_layer_norm "
    "prelu"
)
_LINALG = "cdist linalg_householder_product pinverse tril triu"
_SHAPES = "constant_pad_nd expand expand_copy"
_SEARCHES = "searchsorted.Tensor"
_RANGES = " ".join(
    f"{name}.{ends}"
    for name in ("linspace", "logspace")
    for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
)
_NAMES = " ".join([_PRODUCTS, _POINTWISE, _LAYERS, _LINALG, _SHAPES, _SEARCHES, _RANGES]).split()


# torch decomposes the first two before any batching rule could see them. It registers the rules
# behind the others from Python, and overriding those would break them for the rest of the process.
@precedes(
    *("aten::linear", "aten::binary_cross_entropy_with_logits", "aten::addr", "aten::nll_loss_nd"),
    when=lambda *_: internals.is_under_vmap(),
)
@wraps(*(f"aten::{name}" for name in _NAMES))
def as_torch_does(stock: Callable[..., Any], *args: Any) -> Any:
    return stock(*args)


@wraps("aten::convolution")
def convolution(
    stock: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """The kernel for one sample takes a bias of any dtype, but those for a batch do not."""
    return stock(x, weight, None if bias is None else bias.to(x.dtype), *options)
