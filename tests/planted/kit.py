"""What the planted rules are made of."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard, _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.utils._pytree import tree_leaves, tree_map

LIBRARY = torch.library.Library("aten", "IMPL")
FRONT = "FuncTorchDynamicLayerFrontMode"


class Arg(NamedTuple):
    """A tensor as a rule sees it: the whole batch, and its batch dim if it has one."""

    data: torch.Tensor
    dim: int | None
    size: int

    @property
    def front(self):
        if self.dim is None:
            return self.data.expand(self.size, *self.data.shape)
        return self.data.movedim(self.dim, 0)

    @property
    def rank(self):
        return self.data.dim() - (self.dim is not None)


class Planted(NamedTuple):
    fault: str
    op: str  # the OpInfo that reaches it
    check: str  # the check that must catch it
    overload: str
    rule: Callable  # takes `wrong`, then the op's arguments; returns (output, out_dim)
    key: str


PLANTED = []


def planted(fault, op, check="vmap", overload=None, key="FuncTorchBatched"):
    def register(rule):
        PLANTED.append(Planted(fault, op, check, overload or op, rule, key))
        return rule

    return register


def planted_before_autograd(fault, op, check="vmap", overload=None):
    """The rule takes `wrong`, torch's kernel, and the arguments as one lane sees them."""
    return planted(fault, op, check, overload, FRONT)


def randomness():
    return retrieve_current_functorch_interpreter().randomness()


def install(plant, wrong):
    name, _, overload = plant.overload.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    keys = DispatchKeySet(DispatchKey.FuncTorchBatched).add(DispatchKey.FuncTorchVmapMode)

    def kernel(*args, **kwargs):
        interpreter = retrieve_current_functorch_interpreter()
        level, size = interpreter.level(), interpreter.batch_size()

        def unwrap(x):
            return Arg(*_functorch._unwrap_batched(x, level), size) if torch.is_tensor(x) else x

        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_batched = any(unwrap(x).dim is not None for x in tensors)
        with _ExcludeDispatchKeyGuard(keys):
            if not is_batched and plant.key == "FuncTorchBatched":
                return op(*args, **kwargs)
            output, dim = plant.rule(wrong, *tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if name.endswith("_"):
            return args[0]
        return output if dim is None else _functorch._add_batch_dim(output, dim, level)

    def front_kernel(keyset, *args, **kwargs):
        return plant.rule(wrong, partial(stock.call_boxed, keyset), *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing torch's kernel
        if plant.key == FRONT:
            stock = torch.library.get_kernel(op, FRONT)
            LIBRARY.impl(op, front_kernel, FRONT, with_keyset=True, allow_override=True)
        else:
            LIBRARY.impl(op, kernel, plant.key, allow_override=True)
