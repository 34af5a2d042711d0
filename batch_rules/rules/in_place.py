"""In-place ops that torch leaves to its loop, though their out-of-place form has a rule."""

from typing import Any

import torch
from torch import Tensor

from batch_rules import internals
from batch_rules.conditions import is_differentiated, is_large
from batch_rules.registry import batches, decomposes
from batch_rules.shapes import aligned, as_rows, aten, eager, in_its_parts, shifted

_COMPARISONS = [
    f"{op}_.{of}" for op in ("eq", "ne", "lt", "le", "gt", "ge") for of in ("Scalar", "Tensor")
]
_POINTWISE = """
    addcdiv_ addcmul_ clamp_ clamp_.Tensor conj_physical_ div_.Scalar_mode float_power_.Scalar
    float_power_.Tensor floor_divide_.Scalar floor_divide_.Tensor fmod_.Scalar fmod_.Tensor gelu_
    heaviside_ hypot_ igamma_ igammac_ ldexp_ lerp_.Scalar lerp_.Tensor nextafter_ polygamma_
    pow_.Tensor remainder_.Scalar remainder_.Tensor tril_ triu_ xlogy_.Scalar_Other xlogy_.Tensor
"""
_ALIASES = """
    clip_ clip_.Tensor divide_.Scalar fix_ greater_.Scalar greater_.Tensor greater_equal_.Scalar
    greater_equal_.Tensor less_.Scalar less_.Tensor less_equal_.Scalar less_equal_.Tensor negative_
    not_equal_.Scalar not_equal_.Tensor square_ subtract_.Scalar subtract_.Tensor
"""
_BY_A_COPY = """
    addbmm_ addmm_ addmv_ addr_ baddbmm_ index_reduce_ masked_fill_.Tensor masked_scatter_ put_
    renorm_
"""


def _is_writable(x: Tensor, *others: Any) -> bool:
    """Whether each lane has memory of its own. If not, the call is left to torch."""
    batch, dim = internals.unwrap(x, internals.current_level())
    if dim is None:
        return False
    is_apart = batch.stride(dim) != 0 or batch.shape[dim] < 2
    return is_apart and all(
        internals.lane_levels(y) <= internals.lane_levels(x)
        for y in others
        if isinstance(y, Tensor)
    )


def _has_a_0d_operand_to_promote(x: Tensor, *others: Any) -> bool:
    """A 0-d tensor does not widen the computation, but a batch of them would."""
    tensors = [x, *(y for y in others if isinstance(y, Tensor))]
    return any(y.dtype is not x.dtype for y in tensors) and not all(y.dim() for y in tensors)


def pointwise(name: str) -> None:
    op = eager(name)

    @batches(name, broadcasts=True, when=_is_writable, loops_when=_has_a_0d_operand_to_promote)
    def rule(x: Tensor, *args: Any) -> Tensor:
        return op(*aligned(x, *args))


def by_a_copy(name: str) -> None:
    """A large lane is written where it lies, since the op may touch only a small part of it."""
    op = eager(name.replace("_.", ".").removesuffix("_"))

    @decomposes(name, when=_is_writable, loops_when=is_large)
    def rule(x: Tensor, *args: Any) -> Tensor:
        # The op's backward may need x as it was.
        return x.copy_(op(x.clone() if is_differentiated(x, *args) else x, *args))


for _name in _POINTWISE.split() + _COMPARISONS:
    pointwise(f"aten::{_name}")
for _name in _ALIASES.split():
    decomposes(f"aten::{_name}")(in_its_parts(f"aten::{_name}"))
for _name in _BY_A_COPY.split():
    by_a_copy(f"aten::{_name}")


def _with_a_dim(batch: Tensor) -> Tensor:
    """A 0-d lane counts as a vector of one entry."""
    return batch if batch.dim() > 1 else batch[:, None]


def accumulation(name: str) -> None:
    op = eager(name)

    @batches(name, when=_is_writable)
    def rule(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
        return op(_with_a_dim(x), shifted(dim, x), dtype)


def scatter(name: str) -> None:
    op = eager(name)

    @batches(name, when=_is_writable)
    def rule(x: Tensor, dim: int, index: Tensor, *rest: Any) -> Tensor:
        if not index.numel():  # which may have any rank
            return x
        source, *reduce = rest
        source = _with_a_dim(source) if isinstance(source, Tensor) else source
        return op(_with_a_dim(x), shifted(dim, x), _with_a_dim(index), source, *reduce)


accumulation("aten::cumsum_")
accumulation("aten::cumprod_")
for _name in ("src", "value", "reduce", "value_reduce"):
    scatter(f"aten::scatter_.{_name}")


def _copies_whole_slices(x: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    if not (index.dim() == 1 and index.dtype is torch.long and -x.dim() <= dim < x.dim()):
        return False
    shape = list(x.shape)
    shape[dim] = index.shape[0]
    return source.dtype is x.dtype and list(source.shape) == shape


# The probe would copy a lane, which for a cache of keys is far more than the op writes.
@batches("aten::index_copy_", broadcasts=True, when=_is_writable, skips_probe=_copies_whole_slices)
def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    dim, x, index = shifted(dim, x), _with_a_dim(x), as_rows(index)
    source = _with_a_dim(source).expand(len(x), *[-1] * (x.dim() - 1))
    if len(index) == 1:
        return x.index_copy_(dim, index[0], source)
    shape = [index.shape[1] if d == dim else 1 for d in range(1, x.dim())]
    return aten.scatter_.src(x, dim, index.reshape(len(x), *shape).expand(source.shape), source)
