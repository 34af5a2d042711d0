"""Recomputes the first lanes of a vmap call, leaving no trace in the program."""

import os
import pickle
import random
import signal
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmap_conformance.errors import one_line
from vmap_conformance.internals.hooks import VmapCall, outside_transforms, plain_copy
from vmap_conformance.internals.pytree import tree_leaves
from vmap_conformance.isolation.lifetime import die_with_parent
from vmap_conformance.judge.compare import (
    Tolerance,
    difference,
    tolerance_for,
    widened,
)
from vmap_conformance.ops.seeding import preserved_rng, rng_state
from vmap_conformance.ops.tensors import largest
from vmap_conformance.samples.precision import coarsest
from vmap_conformance.transforms.forms import lane

LANES = 2
# A whole program's rounding adds up, and its conditioning is unknown.
_LENIENCE = 50


class Lane(NamedTuple):
    outputs: list[Tensor] | None = None  # None if the lane cannot be compared
    error: str = ""
    inner: Any = None  # what `collect` returned


def recompute(call: VmapCall, collect: Callable[[], Any]) -> list[Lane]:
    """The first lanes, each from the program's state as it is before the call."""
    tensors = [leaf for leaf in call.leaves if isinstance(leaf, Tensor)]
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    isolate = _in_forked_child if can_fork else _with_rng_restored
    device = str(tensors[0].device)
    indices = range(min(LANES, call.size))
    return [isolate(lambda i=i: _lane(call, i, device)._replace(inner=collect())) for i in indices]  # type: ignore[misc]


def _lane(call: VmapCall, index: int, device: str) -> Lane:
    leaves = [lane(x, dim, index, copy=True) for x, dim in zip(call.leaves, call.in_dims)]
    before = rng_state(device)
    try:
        outputs = tree_leaves(call.call_on(leaves))
    except Exception as error:
        return Lane(error=one_line(error))
    with outside_transforms():
        if not all(map(torch.equal, before, rng_state(device))):
            return Lane()  # vmap and a loop may draw differently
    return Lane([plain_copy(output) for output in outputs if isinstance(output, Tensor)])


def _in_forked_child(compute: Callable[[], Lane]) -> Lane:
    """Whatever the function changes, be it a buffer or a counter, ends with the child."""
    python_state, parent = random.getstate(), os.getpid()
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            die_with_parent(parent)
            random.setstate(python_state)  # fork reseeds it
            torch.set_num_threads(1)
            silence = os.open(os.devnull, os.O_WRONLY)
            for descriptor in (1, 2):
                os.dup2(silence, descriptor)
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            result = compute()
            with outside_transforms(), open(writer, "wb") as pipe:
                pickle.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe, outside_transforms():
            data = pipe.read()
            return pickle.loads(data) if data else Lane()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _with_rng_restored(compute: Callable[[], Lane]) -> Lane:
    with preserved_rng():
        return compute()


def disagreement(call: VmapCall, output: Any, lanes: list[Lane]) -> str | None:
    outputs = [plain_copy(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    dims = call.out_dims_of(output)
    with outside_transforms():
        for index, found in enumerate(lanes):
            if found.error:
                return f"lane {index} raises {found.error}, but vmap returned"
            for number, want in enumerate(found.outputs or ()):
                dim = dims[number]
                got = outputs[number] if dim is None else outputs[number].select(dim, index)
                dtypes = [x.dtype for x in (want, *call.leaves) if isinstance(x, Tensor)]
                limit = min(0.1, _LENIENCE * tolerance_for(coarsest(dtypes)).rtol)
                scale = max(largest(widened(want).double()), 1e-3)
                if differs := difference(got, want, Tolerance(0, limit * scale)):
                    return f"lane {index}, output {number}: {differs.text}"
    return None
