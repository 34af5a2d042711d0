"""Lanes that take different paths, functions that branch on them, and transforms."""

import torch
from torch.func import jvp

X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
N = torch.tensor([1, 2, 2, 1, 2, 1])


def loop(fn):
    return lambda *args: torch.stack([fn(*lane) for lane in zip(*args)])


def branching(x):
    return x.sin() * x if x.sum() > 0 else x.exp()


def halving(x):
    while x.abs().max() > 0.1:
        x = x / 2
    return x


def with_tangent(fn):
    return lambda x: jvp(fn, (x,), (x.cos(),))[1]


def summed(transform):
    return lambda fn: transform(lambda x: fn(x).sin().sum())
