"""What a device can do, and whether it still works."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from vmap_conformance.errors import UsageError, one_line, unknown

# After these, the driver fails every later call of the process.
_LASTING = re.compile(
    r"device-side assert|CUDA error: .*(illegal|misaligned address|launch failure)"
)


class DeviceSpoiled(BaseException):
    """The device fails every later call. Not an Exception, lest it pass for the op's own error."""

    is_transforms_fault = False  # else the plain op did it, on an input that it cannot take


def require_device(device: str) -> None:
    try:
        torch.device(device)
    except RuntimeError:
        raise unknown("device", device, ["cpu", "cuda", "mps", "xpu"]) from None
    if error := _failure_of(device):
        raise UsageError(f"device {device!r} cannot be used: {one_line(error, 150)}")


@contextmanager
def watching_health(device: str) -> Iterator[None]:
    """Raises DeviceSpoiled if the block leaves the device unusable."""
    try:
        yield
    except Exception as error:
        if _LASTING.search(str(error)) or _failure_of(device):
            raise DeviceSpoiled(one_line(error)) from error
        raise
    # A kernel fails long after its call has returned.
    if device != "cpu" and (late := _failure_of(device)):
        raise DeviceSpoiled(one_line(late)) from late


def _failure_of(device: str) -> Exception | None:
    """The error of a trivial call, if any. Its copy to the CPU waits for earlier kernels."""
    try:
        torch.ones(1, dtype=torch.float32, device=device).cpu()
    except Exception as error:
        return error
    return None


@cache
def widest_float(device: str | torch.device) -> torch.dtype:
    """float64, where the device has it. MPS does not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    return dtype not in (torch.float64, torch.complex128) or widest_float(device) is torch.float64
