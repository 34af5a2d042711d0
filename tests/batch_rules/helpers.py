"""Inputs and references that the tests of several rules share."""

import math

import torch

from vmap_conformance.transforms.forms import loop


def rand(*shape):
    """Uneven values between 0.5 and 1.5, made without a draw, which vmap would refuse."""
    return 1 + torch.arange(math.prod(shape)).double().square().sin().reshape(shape) / 2


def uniform(*shape):
    return torch.rand(shape, dtype=torch.float64)


def looped(fn, *batches):
    return loop(fn, [0] * len(batches))(*batches)


def autograd(fn, x, *rest):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x, *rest), x)[0]


def gradient(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).sin().sum(), x)[0]
