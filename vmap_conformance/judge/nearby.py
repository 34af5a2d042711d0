"""Points beside a trial's inputs, the same in every run."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from vmap_conformance.ops.seeding import generator_from
from vmap_conformance.ops.tensors import is_inexact

Reach = Callable[[int, Tensor], Tensor | float]  # given an input's position, how far it may move


def nearby(inputs: Sequence[Tensor], reach: Reach, pairs: int = 1) -> Iterator[list[Tensor]]:
    """The inputs, moved both ways along random directions, each entry within its reach."""
    generator = generator_from("nearby")

    def shift(position: int, tensor: Tensor) -> Tensor | None:
        if not is_inexact(tensor):
            return None
        noise = (2 * torch.rand(tensor.shape, generator=generator) - 1).to(tensor)
        return noise * reach(position, tensor) * (1 + 0.5j if tensor.is_complex() else 1)

    for _ in range(pairs):
        shifts = [shift(*each) for each in enumerate(inputs)]
        for sign in (1, -1):
            yield [x if s is None else x + sign * s for x, s in zip(inputs, shifts)]
