"""`requires_grad`, `requires_grad_()` and `torch.autograd.grad` inside a transformed function.

Autograd follows the batch under a batched tensor, and the tensor itself denies that it requires
grad. So `if x.requires_grad: x.register_hook(...)` silently does nothing.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from batch_rules import gate
from batch_rules.gate.internals import next_sequence_number, sequence_number
from batch_rules.internals import (
    is_batched,
    is_tracing,
    lane_levels,
    layers_of,
    never_compiled,
    tree_flatten,
    tree_unflatten,
    unwrap,
    wrap,
)
from batch_rules.rules.derivatives.internals import is_followed
from batch_rules.training import internals

# By level, the sequence number of the first node that each vmap in force may make.
_first_nodes: ContextVar[dict[int, int]] = ContextVar("first_nodes")


class WhileAVmapRuns:
    """Gives a class attributes only for a time, since all other code would pay for them too."""

    def __init__(self, owner: type, attributes: dict[str, Any]) -> None:
        self._owner, self._attributes = owner, attributes
        self._lock, self._users = threading.RLock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for name, attribute in self._attributes.items():
                    setattr(self._owner, name, attribute)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for name in self._attributes:
                    delattr(self._owner, name)


def is_users(module: str) -> bool:
    return module.partition(".")[0] not in ("torch", "batch_rules")


def _of_the_batch(name: str) -> Callable[[Tensor], Any]:
    stock = internals.ATTRIBUTES[name].__get__

    def get(x: Tensor) -> Any:
        if is_batched(x) and gate.is_open() and _wants_the_truth(sys._getframe(1).f_globals):
            x = internals.without_lanes(x)
        return stock(x)

    return never_compiled(get, True)


def _wants_the_truth(asker: dict[str, Any]) -> bool:
    """Most of torch is written for its own answer, and `torch.func` depends on it."""
    module = asker.get("__name__", "")
    return is_users(module) or module.startswith(("torch.autograd", "torch.nn.functional"))


def _set_requires_grad(x: Tensor, requires_grad: bool) -> None:
    if is_batched(x) and gate.is_open() and can_mark(x, requires_grad):
        x.requires_grad_(requires_grad)
    else:
        internals.ATTRIBUTES["requires_grad"].__set__(x, requires_grad)


_PROPERTIES = {
    "requires_grad": property(_of_the_batch("requires_grad"), _set_requires_grad),
    "grad_fn": property(_of_the_batch("grad_fn")),
    "is_leaf": property(_of_the_batch("is_leaf")),
}


seeing_through_lanes = WhileAVmapRuns(Tensor, _PROPERTIES)


def may_record(*_: Any, **__: Any) -> bool:
    """It changes no op's result, so with the gate closed it does not even count as reached."""
    is_eager = not (torch.compiler.is_compiling() or is_tracing())
    return is_eager and torch.is_grad_enabled() and gate.is_open()


def with_own_views(
    vmap: Callable[..., Any], func: Any, size: int, dims: Any, args: Any, /, *rest: Any, **kw: Any
) -> Any:
    """A loop gives the function views. A hook or a mark must not stay on the caller's tensor."""
    with internals.unobserved():
        views = [x if dim is None else _own_view(x) for x, dim in zip(args, dims)]
    token = _first_nodes.set(
        {**_first_nodes.get({}), internals.depth() + 1: next_sequence_number()}
    )
    try:
        with seeing_through_lanes:
            result = vmap(func, size, dims, views, *rest, **kw)
    finally:
        _first_nodes.reset(token)
    with internals.unobserved():  # torch returns an argument that is not moved as the same object
        originals = {id(view): x for view, x in zip(views, args) if _is_still_a_twin(view, x)}
        leaves, structure = tree_flatten(result)
        if not any(id(y) in originals for y in leaves):
            return result
        own = [y if is_followed(y) else originals.get(id(y), y) for y in leaves]
        return tree_unflatten(own, structure)


def _is_still_a_twin(view: Tensor, x: Tensor) -> bool:
    """An op such as `squeeze_` changes the view alone."""
    return view is not x and (view.shape, view.stride()) == (x.shape, x.stride())


def is_made_once_for_all_lanes(x: Tensor) -> bool:
    """Whether it was computed in a vmap that does not batch it. A loop makes one for each lane."""
    node, first_nodes = internals.without_lanes(x).grad_fn, _first_nodes.get({})
    sharing = set(internals.innermost_vmaps()).intersection(first_nodes) - lane_levels(x)
    return node is not None and any(sequence_number(node) >= first_nodes[n] for n in sharing)


def _own_view(x: Tensor) -> Tensor:
    is_ordinary = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
    is_inexact = x.is_floating_point() or x.is_complex()
    return x[...] if is_ordinary and is_inexact and not x.is_nested else x


def can_mark(x: Tensor, requires_grad: bool = True) -> bool:
    """Whether `requires_grad_` would do under the transforms just what it does in a loop."""
    if torch.compiler.is_compiling() or not internals.is_marking_refused():
        return False
    if not requires_grad:  # that would have to stop the outer derivatives too
        return not any(layer.requires_grad for layer in layers_of(x))
    batch, vmaps = internals.without_lanes(x), internals.vmaps()
    recording = [level for level in range(1, internals.depth() + 1) if level not in vmaps]
    # Only the innermost derivative's graph can be seen from inside. -1 is plain autograd's level.
    return batch.requires_grad or internals.level_of(batch) == max(recording, default=-1)


def mark(stock: Callable[..., Tensor], x: Tensor, requires_grad: bool = True) -> Tensor:
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(Tensor.requires_grad_, (x,), x, requires_grad)
    batch = internals.without_lanes(x)
    if batch.requires_grad != requires_grad:
        batch.requires_grad = requires_grad
    return x


def is_within_each_lane(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> bool:
    """A gradient by a tensor that the lanes share would take a backward pass for each."""
    if torch.compiler.is_compiling() or kwargs.get("accumulate_grad", True) or len(args) != 5:
        return False
    if not (isinstance(outputs[0], Tensor) and is_batched(outputs[0])):
        return False
    if any(g is None for g in args[0]):  # an output does not require grad, as torch will say
        return False
    tensors, level = (*outputs, *args[3]), internals.depth()
    return all(
        isinstance(x, Tensor) and is_batched(x) and internals.level_of(x) == level for x in tensors
    )


def gradient_of_the_batch(
    stock: Callable[..., Any],
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    allow_unused: bool,
    accumulate_grad: bool,
    **options: Any,  # those of later releases, which `torch.autograd.grad` takes too
) -> tuple[Tensor | None, ...]:
    """No lane depends on another's input, so one backward pass gives each its own gradient."""
    layer: Any = internals.innermost()
    level = layer.level()
    ys: list[Any] = [unwrap(y, level) for y in outputs]
    gs = [unwrap(g, level) for g in cotangents]
    xs, dims = zip(*(unwrap(x, level) for x in inputs))
    with layer.lower():
        placed = [
            g.unsqueeze(dim).expand_as(y) if own is None else g.movedim(own, dim)
            for (g, own), (y, dim) in zip(gs, ys)
        ]
        gradients = torch.autograd.grad(
            [y for y, _ in ys],
            xs,
            placed,
            retain_graph,
            create_graph,
            allow_unused=allow_unused,
            **options,
        )
    return tuple(None if g is None else wrap(g, dim, level) for g, dim in zip(gradients, dims))
