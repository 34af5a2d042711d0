"""Each excuse removes a false alarm, and still lets a real fault beside it through."""

from typing import NamedTuple

import pytest
import torch

from tests.planted.functions import (
    batched_as,
    pointwise,
    rand,
    reverses_lanes,
    right_cube,
    tensor,
    wrong_cube,
)
from vmap_conformance import check
from vmap_conformance.judge import excuses
from vmap_conformance.knowledge import glossary


class Pair(NamedTuple):
    check: str
    args: tuple
    innocent: object
    guilty: object


def raising(error, when=lambda batch: True):
    def rule(batch):
        if when(batch):
            raise error
        return batch.clone()

    return batched_as(lambda x: x.clone(), rule)


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.square().sum()
    return x * scale


def by_strides(x):
    return x + (not x.is_contiguous())


def scattered(index, source):
    return source.new_zeros(2, *source.shape[1:]).index_copy(0, index, source)


def write_into_first(value):
    def write(x, y):
        return x.copy_(value(y))

    return write


def drops_the_batch(value):
    """Under vmap it passes its first lane off as all of them."""

    class FirstLane(torch.autograd.Function):
        forward = staticmethod(value)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, y: (value(y.select(dims[0], 0)), None))

    return FirstLane.apply


def with_99_entries_under_vmap(pick):
    class Pick(torch.autograd.Function):
        forward = staticmethod(pick)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, x: (x.new_empty(info.batch_size, 99), 0))

    return Pick.apply


def log_with_a_pole(backward_error):
    class Log(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: (x - 1).abs().log())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            if torch._C._functorch.is_functorch_wrapped_tensor(g) and (x == 1).any():
                raise backward_error
            return g / (x - 1)

    return Log.apply


def draws_nothing(x):
    return x + torch.rand(0).sum()


def by_number(x, n):
    return x + (n.item() if n.dtype is torch.int64 else n)


class UncheckedTake(torch.autograd.Function):
    """Reads beside its input where there is memory, as a kernel without a bounds check would."""

    setup_context = staticmethod(lambda ctx, inputs, output: None)

    @staticmethod
    def forward(x, index):
        memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
        return memory[(x.storage_offset() + index).clamp(0, len(memory) - 1)]

    @staticmethod
    def vmap(info, dims, *args):
        lanes = ([x if d is None else x.select(d, i) for x, d in zip(args, dims)] for i in range(3))
        return torch.stack([UncheckedTake.forward(*lane) for lane in lanes]), 0


unchecked_take = UncheckedTake.apply
X = rand(4)
KINKED = tensor(0.0, 1.1, 0.6, -0.7)
PAIRS = {
    "needless-guard": Pair(
        "vmap",
        (X,),
        draws_nothing,
        lambda x: draws_nothing(raising(RuntimeError("randomness error mode"))(x)),
    ),
    "tensor-for-number": Pair(
        "vmap_dtypes", (X, rand()), by_number, lambda x, n: by_number(reverses_lanes(x), n)
    ),
    "no-derivative-here: singular matrix": Pair(
        "grad",
        (tensor(1.0, 2.0, 3.0),),
        log_with_a_pole(torch.linalg.LinAlgError("singular")),
        log_with_a_pole(RuntimeError("an accident")),
    ),
    "depends-on-strides: refusal": Pair(
        "vmap",
        (rand(2, 3),),
        lambda x: x.view(-1),
        lambda x: raising(IndexError(), lambda batch: len(batch) == 1)(x.view(-1)),
    ),
    "same-write": Pair(
        "vmap_inplace",
        (X, X + 1),
        write_into_first(drops_the_batch(lambda y: torch.ones_like(y))),
        write_into_first(drops_the_batch(lambda y: y.clone())),
    ),
    "no-definite-shape": Pair(
        "vmap_empty",
        (X,),
        with_99_entries_under_vmap(lambda x: x[x > 0]),
        with_99_entries_under_vmap(lambda x: x.clone()),
    ),
    "own-lane-overflow": Pair(
        "vmap_values",
        (X,),
        batched_as(lambda x: 2 * x, lambda batch: (2 * batch).nan_to_num(*[torch.nan] * 3)),
        batched_as(lambda x: 2 * x, lambda batch: 2 * batch + 0 * batch.sum(0)),
    ),
    "undefined: read": Pair(
        "vmap_values",
        (X, torch.tensor([3])),
        unchecked_take,
        lambda x, index: unchecked_take(reverses_lanes(x), index),
    ),
    "no-derivative-here: NaN": Pair(
        "jacfwd",
        (tensor(1.1, 0.6, -0.7),),
        torch.sqrt,
        pointwise(torch.sqrt, lambda x: 0.5 / x.sqrt() + torch.where(x > 1, torch.nan, 0)),
    ),
    "depends-on-strides": Pair(
        "vmap",
        (X,),
        batched_as(by_strides, lambda batch: torch.stack([*map(by_strides, batch)])),
        batched_as(by_strides, lambda batch: torch.stack([*map(by_strides, batch)]).flip(0)),
    ),
    "undefined": Pair(
        "grad",
        (torch.tensor([1]), rand(1, 2)),
        lambda index, source: scattered(index.flatten(), source.flatten(0, -2)),
        lambda index, source: scattered(index.flatten(), wrong_cube(source).flatten(0, -2)),
    ),
    "kink-inside": Pair(
        "grad",
        (KINKED,),
        lambda x: right_cube(1 + x.relu() - (-x).relu()),
        lambda x: wrong_cube(1 + x.relu() - (-x).relu()),
    ),
    "no-grad-in-forward-mode": Pair(
        "hessian",
        (X,),
        scaled_without_grad,
        lambda x: wrong_cube(x) + 0 * scaled_without_grad(x),
    ),
}
# These need no excuse: the oracles' own errors cover them.
BY_THE_ERROR_MODEL = {
    "residue": Pair(
        "jacfwd",
        (tensor(0.3, 30.0),),
        pointwise(torch.tanh, lambda x: 1 - x.tanh() ** 2, forward_slope=lambda x: x.cosh() ** -2),
        pointwise(torch.tanh, lambda x: 1 - x.tanh() ** 2, forward_slope=lambda x: x.cosh() ** -3),
    ),
    "stopped-gradient": Pair(
        "grad",
        (X,),
        lambda x: right_cube(x + (x.round() - x).detach()),
        lambda x: wrong_cube(x + (x.round() - x).detach()),
    ),
    "no_grad in forward mode": Pair(
        "jvp",
        (X,),
        scaled_without_grad,
        lambda x: pointwise(torch.sin, torch.cos, forward_slope=torch.sin)(scaled_without_grad(x)),
    ),
    "not-smooth": Pair(
        "grad",
        (KINKED,),
        pointwise(lambda x: x.sign() + x**3, lambda x: 3 * x**2),
        pointwise(lambda x: x.sign() + x**3, lambda x: x**2),
    ),
    "ill-conditioned": Pair(
        "vmap",
        (tensor(1e9 + 0.1, 0.3, 0.7),),
        batched_as(torch.sin, lambda x: (x * (1 + 2**-52)).sin()),
        batched_as(torch.sin, lambda x: (x * (1 + 2**-52)).sin() + 1e-8),
    ),
    "rounding": Pair(
        "jacfwd",
        (rand(4, dtype=torch.float32),),
        pointwise(lambda x: x * x, lambda x: 2 * x, forward_slope=lambda x: 2 * (x + 2048 - 2048)),
        pointwise(
            lambda x: x * x, lambda x: 2 * x, forward_slope=lambda x: 2 * x * (x.itemsize == 8)
        ),
    ),
}
each_code = pytest.mark.parametrize("code", PAIRS)


def test_every_excuse_has_a_pair():
    assert {code.partition(":")[0] for code in PAIRS} == {each.code for each in excuses.EXCUSES}
    assert {each.code for each in excuses.EXCUSES} <= set(glossary.EXCUSES)


@pytest.mark.parametrize("pair", BY_THE_ERROR_MODEL.values(), ids=BY_THE_ERROR_MODEL)
def test_precision_needs_no_excuse(pair, monkeypatch):
    monkeypatch.setattr(excuses, "EXCUSES", ())
    assert verdict_on(pair.innocent, pair).status == "pass"
    assert verdict_on(pair.guilty, pair).status == "wrong"


def verdict_on(fn, pair):
    return check(fn, pair.args, checks=pair.check)[pair.check]


@each_code
def test_it_removes_a_false_alarm(code, monkeypatch):
    pair = PAIRS[code]
    entry = verdict_on(pair.innocent, pair)
    assert entry.status in ("pass", "untested") and entry.excused.get(code.partition(":")[0]), entry

    monkeypatch.setattr(excuses, "EXCUSES", ())
    assert verdict_on(pair.innocent, pair).status not in ("pass", "untested")


@each_code
def test_a_real_fault_beside_it_is_still_caught(code):
    entry = verdict_on(PAIRS[code].guilty, PAIRS[code])
    assert entry.status.is_fault and entry.fails, entry


def test_an_excused_case_is_no_comparison():
    entry = verdict_on(PAIRS["no-definite-shape"].innocent, PAIRS["no-definite-shape"])
    assert (entry.status, entry.cases) == ("untested", 0)
    assert "no-definite-shape: The shape depends on the data" in entry.explanation
