"""torch's lists of OpInfos, and drawing samples from them."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vmap_conformance._torch.private import private

_OP_DB = "torch.testing._internal.common_methods_invocations"


@contextmanager
def _quiet_import() -> Iterator[None]:
    """On a CUDA build without a GPU, importing torch's test helpers warns of that."""
    logger = logging.getLogger("torch.utils.cpp_extension")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def _without(*packages: str) -> Iterator[None]:
    """Inside the block, those that are not yet imported seem not to be installed."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@_quiet_import()
@_without("scipy", "hypothesis")  # a third of the import, for references that we do not use
def torch_opinfos() -> list[Any]:
    return [
        *private(_OP_DB, "op_db"),
        *private("torch.testing._internal.autograd_function_db", "autograd_function_db"),
        *private("torch.testing._internal.custom_op_db", "custom_op_db"),
    ]


@_quiet_import()
def opinfo_class(name: str) -> Any:
    """`OpInfo`, `SampleInput` or `ErrorInput`."""
    return private("torch.testing._internal.opinfo.core", name)


def draw_samples(info: Any, device: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[Any]:
    # `info.sample_inputs` would reseed before each sample, walk the stack, and let an
    # environment variable narrow the list.
    return iter(info.sample_inputs_func(info, device, dtype, requires_grad))


def draw_error_samples(info: Any, device: str) -> Iterator[Any]:
    errors = info.error_inputs_func(info, device) if info.error_inputs_func else ()
    return (error.sample_input for error in errors)


def gradcheck_wrapper(info: Any) -> Callable[..., Any] | None:
    """None if it only reseeds, which would give every lane the same draws."""
    reseeds = info.gradcheck_wrapper is private("torch.testing._utils", "wrapper_set_seed")
    return None if reseeds else info.gradcheck_wrapper


@contextmanager
def without_reseeding() -> Iterator[None]:
    """Lets random OpInfos draw freely. As shipped, each call reseeds and repeats the last."""
    module: Any = sys.modules.get(_OP_DB)
    if module is None:
        yield
        return
    original = private(_OP_DB, "wrapper_set_seed")
    module.wrapper_set_seed = _call
    try:
        yield
    finally:
        module.wrapper_set_seed = original


def _call(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)
