"""Stepping into calls of the transforms, however a program has imported them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from vmap_conformance.internals.private import private
from vmap_conformance.internals.pytree import tree_flatten, tree_unflatten

Around = Callable[..., Any]
_DERIVATIVES = ("grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums")


class VmapCall(NamedTuple):
    func: Callable[..., Any]
    size: int
    in_dims: list[int | None]  # for each leaf of the arguments
    leaves: list[Any]
    structure: Any
    out_dims: Any
    kwargs: dict[str, Any]

    def call_on(self, leaves: list[Any]) -> Any:
        return self.func(*tree_unflatten(leaves, self.structure), **self.kwargs)

    def out_dims_of(self, output: Any) -> list[int | None]:
        """For each tensor in the output."""
        leaves, structure = tree_flatten(output)
        spread = private("torch.utils._pytree", "_broadcast_to_and_flatten")
        dims = spread(self.out_dims, structure) or self.out_dims  # (0,) suits a lone tensor
        return [dim for dim, leaf in zip(dims, leaves) if isinstance(leaf, Tensor)]


@contextmanager
def intercepting(around_vmap: Around, around_derivative: Around) -> Iterator[None]:
    """Each hook is given a function that carries on; the first also gets the `VmapCall`."""
    vmap_module, derivatives_module = "torch._functorch.vmap", "torch._functorch.eager_transforms"
    flat_vmap = private(vmap_module, "_flat_vmap")

    def vmap(*args: Any, **kwargs: Any) -> Any:
        call = VmapCall(*args[:6], kwargs)  # type: ignore[call-arg]
        return around_vmap(partial(flat_vmap, *args, **kwargs), call)

    def derivative(original: Around, /, *args: Any, **kwargs: Any) -> Any:
        return around_derivative(partial(original, *args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(_replacing(vmap_module, "_flat_vmap", vmap))
        for name in _DERIVATIVES:
            hook = partial(derivative, private(derivatives_module, name))
            stack.enter_context(_replacing(derivatives_module, name, hook))
        yield


@contextmanager
def _replacing(module_name: str, name: str, hook: Around) -> Iterator[None]:
    """If someone has wrapped it again meanwhile, theirs stays, and this passes calls through."""
    module, original = import_module(module_name), private(module_name, name)

    def current(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs)

    setattr(module, name, current)
    try:
        yield
    finally:
        hook = original
        if getattr(module, name) is current:
            setattr(module, name, original)


def plain_copy(tensor: Any) -> Any:
    """The values of a tensor that a derivative may be tracking, outside of every transform."""
    functorch = private("torch._C", "_functorch")
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    with outside_transforms():
        return tensor.detach().cpu().clone()


def is_transformed(tensor: Tensor) -> bool:
    """Whether it exists only inside a transform, as one lane of a vmap does."""
    return private("torch._C", "_functorch").is_functorch_wrapped_tensor(tensor)


def outside_transforms() -> Any:
    """A context in which tensor operations ignore the transforms that are active."""
    return private("torch._C", "_DisableFuncTorch")()
