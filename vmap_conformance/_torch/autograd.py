"""What autograd knows about a call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def write_count(tensor: Tensor) -> int:
    """Grows with every in-place write to the tensor."""
    return tensor._version


def passes_through_custom_op(outputs: Iterable[Tensor]) -> bool:
    """Whether the graph holds a node made by `torch.library.register_autograd`."""
    return any(map(_is_of_a_custom_op, _nodes(outputs)))


def functions_behind(outputs: Iterable[Tensor]) -> list[Any]:
    """Each `autograd.Function` in the graph, other than those of custom ops."""
    nodes = (node for node in _nodes(outputs) if not _is_of_a_custom_op(node))
    return list(dict.fromkeys(n._forward_cls for n in nodes if hasattr(n, "_forward_cls")))


def _is_of_a_custom_op(node: Any) -> bool:
    return node.name().startswith("GeneratedBackwardFor_")


def _nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            yield node
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]


def is_inside_custom_function() -> bool:
    """Whether an autograd.Function's forward is running. It turns forward AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_inside_a_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_once_differentiable(backward: object) -> bool:
    code = getattr(backward, "__code__", None)
    return getattr(code, "co_qualname", "").startswith("once_differentiable.")
