"""Keeps float32 kernels from computing in fewer digits, as cuDNN's do by default."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from vmap_conformance._torch.private import private

# Importing torch's OpInfos forbids setting these through `torch.backends`.
_precision_of = private("torch._C", "_get_fp32_precision_getter")
_set_precision = private("torch._C", "_set_fp32_precision_setter")
_KERNELS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
# The older flags must agree with the newer ones, or reading them raises. Each has its exact value.
_OLDER_FLAGS: list[tuple[Any, Any, Any]] = [
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    (
        private("torch._C", "_get_cudnn_allow_tf32"),
        private("torch._C", "_set_cudnn_allow_tf32"),
        False,
    ),
]


@contextmanager
def without_tf32() -> Iterator[None]:
    with ExitStack() as restore:
        for kernel in _KERNELS:
            restore.callback(_put_back, kernel, _precision_of(*kernel))
        for read, write, exact in _OLDER_FLAGS:
            with suppress(RuntimeError):  # the program has used only the newer ones
                if (before := read()) != exact:
                    restore.callback(write, before)
                    write(exact)
        for kernel in _KERNELS:
            if _precision_of(*kernel) not in ("none", "ieee"):
                _set_precision(*kernel, "ieee")
        yield


def _put_back(kernel: tuple[str, str], precision: str) -> None:
    """A setting that was inherited from the backend stays inherited."""
    for value in ("none", precision):
        if _precision_of(*kernel) != precision:
            _set_precision(*kernel, value)
