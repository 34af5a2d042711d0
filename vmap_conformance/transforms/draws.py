"""Compares two batches of random draws. Repro scripts copy this, as they do `forms`."""

from __future__ import annotations

from typing import Any

import torch


def distribution_gap(got: Any, want: Any) -> float:
    """How far two batches of draws are from having one distribution, between 0 and 1.

    It is the largest Kolmogorov-Smirnov distance over some statistics of a lane, and over the
    differences between neighbouring lanes, which show dependence.
    """

    def statistics(batch: Any) -> Any:
        batch = torch.view_as_real(batch.resolve_conj()) if batch.is_complex() else batch
        x = batch.reshape(len(batch), -1).cpu().double().nan_to_num(0, 0, 0)
        mixed = x @ torch.linspace(1, 2, x.shape[1], dtype=x.dtype).cos()
        per_lane = torch.stack([x[:, 0], x[:, -1], x.mean(1), x.square().mean(1), x.amax(1), mixed])
        return torch.cat([per_lane, (per_lane - per_lane.roll(1, 1)).abs()]).sort().values

    def lead(a: Any, b: Any) -> float:
        slack = rounding * (1 + b.abs().amax(1, keepdim=True))  # it must not split a tie
        counts = torch.searchsorted(a, a, right=True) - torch.searchsorted(b, a + slack, right=True)
        return float(counts.max() / a.shape[1])

    rounding = max(1e-4, 2 * torch.finfo(want.dtype).eps if want.is_floating_point() else 0)
    a, b = statistics(got), statistics(want)
    return max(lead(a, b), lead(b, a))
