"""One unbatched call of an op, with different data for each lane."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.internals.autograd import write_count
from vmap_conformance.internals.dispatch import KernelRecorder
from vmap_conformance.internals.pytree import tree_leaves
from vmap_conformance.ops import breadcrumb
from vmap_conformance.ops.op import Function, Op, dtype_name
from vmap_conformance.ops.seeding import rng_state
from vmap_conformance.ops.template import Template, Tensors

LANES = 6  # enough for nested batches of 2 by 3; larger batches repeat them


class Eager(NamedTuple):
    """What one plain call showed."""

    error: Exception | None = None
    outputs: Tensors = ()
    mutated: tuple[int, ...] = ()
    grows: bool = False  # it resized a tensor beyond its memory
    draws: bool = False  # it used the random number generator
    needs_tidying: bool = False  # it returned sparse tensors, or other values beside tensors


# vmap takes the repr of its function on every call, and printing every lane is slow.
@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    op: Op
    label: str
    fn: Function
    template: Template
    lanes: tuple[Tensors, ...]
    wrapper: Function | None = None  # as `Op.gradcheck_wrapper`
    well_defined: Function | None = None  # as in `Example`
    wrt: tuple[int, ...] = ()  # the tensors to differentiate by
    derivation: str = ""  # how it was made from one of the op's own samples
    kept_outputs: tuple[int, ...] | None = None  # if set, return just these, as real tensors
    uses_custom_op: bool = False  # its backward comes, in part, from register_autograd
    in_place: bool = False  # let the op write to the tensors that it is given

    def __repr__(self) -> str:
        return self.op.name

    @property
    def tensors(self) -> Tensors:
        return self.lanes[0]

    @cached_property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    @cached_property
    def varies(self) -> tuple[bool, ...]:
        """For each tensor, whether the lanes hold different data."""
        return tuple(
            any(not identical(first, other) for other in others)
            for first, *others in zip(*self.lanes)
        )

    @cached_property
    def has_finite_outputs(self) -> bool:
        return all(map(is_finite, self.eager.outputs))

    @cached_property
    def eager(self) -> Eager:
        if not self.derivation:
            breadcrumb.leave(f"{self.label}, without any transform")
        try:
            if self.derivation:
                breadcrumb.probe(self.label)
            return self.try_eagerly(self.tensors)
        except Exception as error:
            return Eager(error.with_traceback(None))

    @cached_property
    def kernels(self) -> set[object]:
        """Samples that differ in these take different paths through a composite op."""
        return {kernel for kernel, _ in self.kernel_calls(self.tensors)}

    def kernel_calls(self, tensors: Tensors) -> list[tuple[Any, tuple[Any, ...]]]:
        copies = [copy_with_storage(tensor) for tensor in tensors]
        recorder = KernelRecorder()
        with suppress(Exception), recorder:
            self.call_plainly(*copies)
        return recorder.calls

    def try_eagerly(self, tensors: Tensors) -> Eager:
        copies = [copy_with_storage(tensor) for tensor in tensors]
        before = rng_state(self.op.device)
        leaves = tree_leaves(self.call_plainly(*copies))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return Eager(
            outputs=tuple(_dense(output).detach() for output in outputs),
            # Both tests, since batch norm does not count its writes to running statistics.
            mutated=tuple(
                position
                for position, (copy, tensor) in enumerate(zip(copies, tensors))
                if write_count(copy) or not identical(copy, tensor)
            ),
            grows=any(
                copy.untyped_storage().nbytes() > tensor.untyped_storage().nbytes()
                for copy, tensor in zip(copies, tensors)
            ),
            draws=not all(map(torch.equal, before, rng_state(self.op.device))),
            needs_tidying=0 < len(outputs) < len(leaves)
            or any(output.layout is not torch.strided for output in outputs),
        )

    def call_plainly(self, *tensors: Tensor) -> Any:
        args, kwargs = self.template.fill(tensors)
        output = (
            self.wrapper(self.fn, *args, **kwargs) if self.wrapper else self.fn(*args, **kwargs)
        )
        if self.well_defined:
            output = self.well_defined(output)
        if self.kept_outputs is None:
            return output
        leaves = tree_leaves(output)
        return tuple(as_real(_dense(leaves[index])) for index in self.kept_outputs)

    def __call__(self, *tensors: Tensor) -> Any:
        """The op as a function of its tensors alone: what transforms and references are given."""
        mutated = self.eager.mutated
        if not self.in_place:
            tensors = with_copies(tensors, mutated)
        output = self.call_plainly(*tensors)
        if self.eager.needs_tidying:
            output = tuple(_dense(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        return (output, *(tensors[i] for i in mutated)) if self.in_place else output

    def derive(self, derivation: str, how: str, **changes: Any) -> "Sample":
        return replace(self, label=f"{self.label}, {how}", derivation=derivation, **changes)

    def map_tensors(
        self, derivation: str, how: str, change: Callable[[Tensor], Tensor], at: Collection[int]
    ) -> "Sample":
        lanes = tuple(
            tuple(change(t) if position in at else t for position, t in enumerate(lane))
            for lane in self.lanes
        )
        return self.derive(derivation, how, lanes=lanes)

    @cached_property
    def call_text(self) -> str:
        """Such as `add(float64[5, 5], float64[5], alpha=2)`."""
        args, kwargs = self.template.fill([_Summary(tensor) for tensor in self.tensors])
        shown = [*map(_short, args), *(f"{k}={_short(v)}" for k, v in kwargs.items())]
        return f"{self.op.name}({', '.join(shown)})"


class _Summary:
    def __init__(self, tensor: Tensor) -> None:
        self.text = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"

    def __repr__(self) -> str:
        return self.text


def _short(value: Any) -> str:
    if isinstance(value, Tensor):
        return repr(_Summary(value))
    text = getattr(value, "__name__", None) or " ".join(repr(value).split())
    return text if len(text) <= 120 else text[:117] + "..."


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def with_copies(tensors: Tensors, positions: Collection[int]) -> Tensors:
    return tuple(t.clone() if i in positions else t for i, t in enumerate(tensors))


def copy_with_storage(tensor: Tensor) -> Tensor:
    """A copy with the same strides and offset, and no writes counted."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor.clone()
    if tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return whole.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def identical(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.is_meta:
        return a.shape == b.shape
    if a.dim() > 32:  # an invalid sample may have more dims than kernels take
        a, b = a.flatten(), b.flatten()
    if a.is_floating_point() and a.itemsize == 1:  # not every float8 can be compared
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def is_inexact(tensor: Tensor) -> bool:
    """Whether it is floating or complex, and has arithmetic, which float8 has not."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def is_finite(tensor: Tensor) -> bool:
    return not is_inexact(tensor) or bool(tensor.isfinite().all())


def is_hermitian(tensor: Tensor) -> bool:
    is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and torch.allclose(tensor, tensor.mH)
