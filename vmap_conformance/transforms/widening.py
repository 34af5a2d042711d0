"""Makes a function compute in float64 throughout, which finite differences need.

Repro scripts copy these definitions, as they do those of `forms`.
"""

from __future__ import annotations

from typing import Any

import torch

from vmap_conformance._torch.pytree import tree_map
from vmap_conformance.transforms.forms import Fn


def widened_throughout(fn: Fn, on_cpu: bool = False) -> Fn:
    """For a function that casts to a narrower dtype, or that holds weights of its own in one."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with Widener(on_cpu):
            return fn(*args, **kwargs)

    return run


class Widener(torch.overrides.TorchFunctionMode):
    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu

    def widen(self, value: Any) -> Any:
        if self.on_cpu and isinstance(value, torch.device):
            return torch.device("cpu")
        value = value.cpu() if self.on_cpu and torch.is_tensor(value) else value
        dtype = value.dtype if torch.is_tensor(value) else value
        if not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
            return value
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return value.to(wide) if torch.is_tensor(value) else wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16", "cfloat", "chalf"):
            func = getattr(torch.Tensor, "cdouble" if name.startswith("c") else "double")
        args, kwargs = tree_map(self.widen, (list(args), kwargs or {}))
        return tree_map(self.widen, func(*args, **kwargs))
