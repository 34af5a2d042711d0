"""torch's own lists of modules to test, and of ops that exist only for its tests."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from vmap_conformance._torch.private import private

_PACKAGE = "torch.testing._internal"


def names_of_test_ops() -> set[str]:
    lists = ("autograd_function_db", "custom_op_db")
    return {info.full_name for name in lists for info in private(f"{_PACKAGE}.{name}", name)}


def module_calls() -> Iterator[Callable[[], Any]]:
    """A call, in training mode, for each sample of each module that torch tests."""
    for info in private(f"{_PACKAGE}.common_modules", "module_db"):
        if not info.module_cls.__module__.startswith("torch.nn."):
            continue
        for sample in info.module_inputs_func(info, "cpu", torch.float64, False, True):
            made, given = sample.constructor_input, sample.forward_input
            if given is not None:
                module = info.module_cls(*made.args, **made.kwargs).double()
                yield partial(module, *given.args, **given.kwargs)
