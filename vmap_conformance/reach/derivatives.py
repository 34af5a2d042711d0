"""Takes an op's derivatives under vmap, calling no op but those that they need.

The sweep's own checks project their results, so with them every op would seem to reach `mv`.
Here a function's own inputs and outputs serve as its tangents and cotangents.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.func import jvp, vjp, vmap

from vmap_conformance._torch.pytree import deep_leaves
from vmap_conformance.ops.tensors import is_inexact
from vmap_conformance.samples.mutations.table import Tier
from vmap_conformance.samples.pool import Pool
from vmap_conformance.samples.sample import Sample
from vmap_conformance.samples.template import Tensors

Function = Callable[..., Tensors]
Derivative = Callable[[Function], Function]


def _reverse(function: Function) -> Function:
    def derivative(*inputs: Tensor) -> Tensors:
        outputs, pull_back, *_ = vjp(function, *inputs)
        return pull_back(outputs)

    return derivative


def _forward(function: Function) -> Function:
    return lambda *inputs: jvp(function, inputs, inputs)[1]


def _reverse_with_batched_cotangents(function: Function) -> Function:
    """As in `jacrev`, which reaches the backward even of an op that vmap refuses."""

    def derivative(*inputs: Tensor) -> Tensors:
        outputs, pull_back, *_ = vjp(function, *inputs)
        return vmap(pull_back)(tuple(torch.stack([y, y]) for y in outputs))

    return derivative


def differentiate_under_vmap(pool: Pool) -> None:
    own = pool.differentiable
    for sample in own + pool.mutants(Tier.COMMON, differentiable=True):
        _under_vmap(sample, _reverse)
        _under_vmap(sample, _forward)
    for sample in own[:8]:
        _under_vmap(sample, lambda function: _reverse(_reverse(function)))
        _under_vmap(sample, lambda function: _forward(_reverse(function)))
        with suppress(Exception):
            _derivative_at(sample, _reverse_with_batched_cotangents, *sample.tensors)


def _under_vmap(sample: Sample, derivative: Derivative) -> None:
    with suppress(Exception):
        batches = map(torch.stack, zip(*sample.lanes[:2]))
        vmap(partial(_derivative_at, sample, derivative), randomness="different")(*batches)


def _derivative_at(sample: Sample, derivative: Derivative, *tensors: Tensor) -> Tensors:
    def function(*varied: Tensor) -> Tensors:
        chosen = dict(zip(sample.wrt, varied))
        outputs = deep_leaves(sample(*(chosen.get(i, t) for i, t in enumerate(tensors))))
        return tuple(y for y in outputs if isinstance(y, Tensor) and is_inexact(y))

    return derivative(function)(*(tensors[i] for i in sample.wrt))
