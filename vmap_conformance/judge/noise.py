"""Reruns a computation with other rounding errors, to see how far they move its result."""

import random
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from vmap_conformance._torch.kernel_results import KernelResults
from vmap_conformance.ops.tensors import is_inexact, largest
from vmap_conformance.transforms.forms import Fn

# A half-precision kernel computes in float32 and rounds once. A wider one rounds many times.
_ULPS_OF_A_WIDE_KERNEL = 8
# These round once, and these not at all. Any other kernel may do either, or round many times.
_ONE_ROUNDING = frozenset(["add", "sub", "rsub", "mul", "div", "pow", "exp", "sin", "cos"])
_NO_ROUNDING = frozenset(["clone", "cat", "stack", "where", "neg", "zeros_like", "ones_like"])
# These subtract numbers near 1 inside, so their tiny results are no more exact than large ones.
_CANCELS_INSIDE = re.compile("softmax|logsumexp|backward|gelu|ndtr|loss|entropy|attention")
# These add up in the dtype of their result, even in half precision, and round after each term.
_ROUNDS_EACH_TERM = re.compile("index_put|index_add|scatter_add|_reduce|^put$")
_ENTRIES_TESTED_FOR_A_COPY = 16


class Noise:
    """Moves the result of each kernel by about one rounding.

    By default it changes nothing that rounding would keep: equal entries stay equal, and zeros and
    whole inputs stay as they are. The worst case moves those too, and so crosses kinks and ties.
    """

    def __init__(self, seed: int, precision: torch.dtype, worst_case: bool = False) -> None:
        self._random = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._eps = torch.finfo(precision).eps
        self._worst_case = worst_case

    def in_kernels(self) -> AbstractContextManager[Any]:
        return KernelResults(self._move_result)

    def on_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """It stands for the roundings inside a kernel, of which half precision has none."""

        def moved(x: Tensor) -> Tensor:
            if not is_inexact(x) or not (self._worst_case or x.itemsize > 2):
                return x
            y = x.detach().clone().resolve_conj()
            self._move(y)
            return y.where((x.real.frac() != 0) | self._worst_case, x)

        return [moved(x) for x in inputs]

    def around(self, fn: Fn) -> Fn:
        def run(*args: Tensor) -> Any:
            moved = self.on_inputs(args)
            with self.in_kernels():
                return fn(*moved)

        return run

    def _move_result(self, kernel: str, operands: list[Tensor], result: Tensor) -> None:
        # A step that is coarser than the function's own precision is a loss, not rounding.
        rounds = is_inexact(result) and torch.finfo(result.dtype).eps <= self._eps
        if not (rounds and result.numel() and operands) or kernel in _NO_ROUNDING:
            return
        if kernel in _ONE_ROUNDING:
            self._move(result)
        elif not _only_copies(operands, result):
            self._move(result, self._lost_in(kernel, operands, result))

    def _lost_in(self, kernel: str, operands: list[Tensor], result: Tensor) -> float:
        """The absolute error that a kernel makes however small its result is.

        A fused kernel may subtract numbers near 1, as a saturated `log_softmax` does. A singular
        value or an eigenvalue is only as exact as the largest one, and a long sum as its largest
        partial sum.
        """
        if self._worst_case and result.itemsize == 2 and _ROUNDS_EACH_TERM.search(kernel):
            terms = max(map(torch.numel, operands)) / result.numel()
            return largest(result) * torch.finfo(result.dtype).eps * max(terms - 1, 0) ** 0.5
        is_spectral = "svd" in kernel or "eig" in kernel
        if not (is_spectral or _CANCELS_INSIDE.search(kernel)):
            return 0.0
        sizes = [largest(x) for x in operands if is_inexact(x)]
        size = max(sizes, default=0.0) if is_spectral else min([1.0, *filter(None, sizes)])
        # What it costs below float64 is known from the float64 twin, so only the bound adds that.
        return size * torch.finfo(result.dtype if self._worst_case else torch.float64).eps

    def _move(self, x: Tensor, at_least: float = 0.0) -> None:
        if x.is_complex():
            if self._worst_case:  # either part may be what is left of a difference of products
                x.mul_(1 + 1j * torch.finfo(x.dtype).eps * self._random.uniform(-1, 1))
            x = torch.view_as_real(x.conj() if x.is_conj() else x)
        info, wide = torch.finfo(x.dtype), torch.promote_types(x.dtype, torch.float32)
        ulps = info.eps * (_ULPS_OF_A_WIDE_KERNEL if x.itemsize > 2 else 1)
        if self._worst_case:
            shares = torch.rand(x.shape, generator=self._generator).to(x.device, wide) * 2 - 1
        else:  # a hash of the bits gives each distinct magnitude its own share
            bits = x.view(getattr(torch, f"int{8 * x.itemsize}")).long()
            shares = (bits * (4 * self._random.getrandbits(61) + 2)).to(wide).mul_(2.0**-63)
        shares.masked_fill_(x.abs() > info.max / 2, 0)  # a mask value must not overflow
        if self._worst_case:
            x.add_(shares, alpha=max(at_least, info.smallest_normal * ulps))
        elif at_least:
            x.addcmul_(x.sign(), shares, value=at_least)
        x.mul_(shares.mul_(ulps).add_(1))


def _only_copies(operands: list[Tensor], result: Tensor) -> bool:
    """As `max`, `sort` and `cat` do. Their backward may look for the very same value."""
    values = result.flatten()[:: 1 + result.numel() // _ENTRIES_TESTED_FOR_A_COPY].real.tolist()
    sources = [x.real for x in operands if x.dtype is result.dtype and x.device == result.device]
    is_copied = (any((x == value).any() for x in sources) for value in set(values) - {0})
    return all(is_copied) and bool(result.any())
