"""torch.func's API with every vmap replaced by a loop, to tell whether vmap is to blame."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.transforms import forms
from vmap_conformance.transforms.forms import Fn

grad = torch.func.grad
jvp = torch.func.jvp
jacrev = partial(torch.func.jacrev, chunk_size=1)


def vmap(fn: Fn, in_dims: Sequence[int | None], out_dims: int = 0, **_: Any) -> Fn:
    return forms.loop(fn, in_dims, out_dims)


def jacfwd(fn: Fn, argnums: Sequence[int], **_: Any) -> Fn:
    def jacobian(args: Sequence[Any], i: int) -> Any:
        x, push = args[i], forms.pushforward(fn, [i], jvp)
        basis = torch.eye(x.numel(), dtype=x.dtype, device=x.device)
        columns = [push(*args, tangent.reshape(x.shape))[1] for tangent in basis]
        return tree_map(lambda *ys: torch.stack(ys, -1).reshape(ys[0].shape + x.shape), *columns)

    return lambda *args: tree_map(lambda *js: js, *(jacobian(args, i) for i in argnums))


def hessian(fn: Fn, argnums: tuple[int, ...]) -> Fn:
    return jacfwd(jacrev(fn, argnums), argnums)
