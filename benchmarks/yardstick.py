"""A fixed piece of work. CPU seconds divided by it can be compared between machines."""

import statistics
import time

import torch


def _lane(x: torch.Tensor) -> torch.Tensor:
    return x.sin() @ x


def _once() -> float:
    batch = torch.arange(75.0).reshape(3, 5, 5)
    began = time.process_time()
    for _ in range(2000):
        want = torch.stack([_lane(x) for x in batch])
        torch.testing.assert_close(torch.vmap(_lane)(batch), want, rtol=1e-3, atol=1e-3)
    return time.process_time() - began


def yardstick() -> float:
    """Its CPU seconds here and now."""
    torch.set_num_threads(1)
    return statistics.median(_once() for _ in range(5))
