"""batch_rules.vmap equals the loop on functions that torch.vmap refuses."""

import inspect
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad
from torch.testing import assert_close

from batch_rules import vmap
from tests.batch_rules.control_flow.lanes import (
    N,
    X,
    branching,
    halving,
    loop,
    summed,
    with_tangent,
)


class Counted:
    """A queue is not put back between runs, as a captured list would be."""

    def __init__(self, fn):
        self._fn, self._calls = fn, SimpleQueue()

    def __call__(self, *args, **kwargs):
        self._calls.put(None)
        return self._fn(*args, **kwargs)

    @property
    def runs(self):
        return self._calls.qsize()


READS = {
    "bool": lambda x, n: x + 1 if n > 1 else x,
    "truth of a float": lambda x, n: x + 1 if x[0] * (n - 1) else x,
    "int": lambda x, n: x * int(n + x[0].abs() / 10),
    "float": lambda x, n: x * float(n / 3),
    "complex": lambda x, n: x * complex(n * 1j).imag,
    "item": lambda x, n: x * n[None].item(),
    "tolist": lambda x, n: x * sum(torch.stack([n, 2 * n]).tolist()),
    "index": lambda x, n: [x, -x, 2 * x][n],
    "range": lambda x, n: sum(x**i for i in range(n)),
    "format": lambda x, n: x * len(f"{n * 9:d}"),
    "equal": lambda x, n: x * torch.equal(n, torch.tensor(2)),
    "allclose": lambda x, n: x * torch.allclose(x, x * n),
    "in": lambda x, n: x * (2 in n[None]),
    "max": lambda x, n: x * max(n, 1.5),
    "slice": lambda x, n: x[:n].sum(),
    "narrow": lambda x, n: x.narrow(0, n, 2),
    "arange": lambda x, n: x * torch.arange(n).sum(),
    "size": lambda x, n: x.view(n, -1)[0, :2],
    "scalar argument": lambda x, n: x.add(x, alpha=n),
    "within torch.nn.functional": lambda x, n: F.pad(x, (n, 0))[:4],
}


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(lambda *a: f(*a).sin().sum())])
@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_a_value_splits_once(name, transform):
    fn = transform(READS[name])
    want, fn = loop(fn)(X, N), Counted(fn)
    assert_close(vmap(fn)(X, N), want)
    assert fn.runs <= 3


def test_lanes_that_agree_run_once():
    fn = Counted(branching)
    assert_close(vmap(fn)(X.abs()), loop(branching)(X.abs()))
    assert fn.runs == 1


def test_nan_agrees_with_itself_and_zeros_differ_by_sign():
    x = torch.tensor([torch.nan, 0.0, -0.0] * 2)
    fn = Counted(lambda x: 1 / torch.tensor(x.item()))
    assert_close(vmap(fn)(x), 1 / x, equal_nan=True)
    assert fn.runs == 4


def test_a_while_loop_stays_vectorised():
    x, fn = X.repeat(200, 1) * 8, Counted(halving)
    assert_close(vmap(fn)(x), loop(halving)(x))
    assert fn.runs < 12


@pytest.mark.parametrize("repeats", [1, 2])
def test_splitting_stops_when_it_does_not_pay(repeats):
    x = torch.arange(300.0).repeat(repeats)

    def fn(x):
        fn.vectorised += torch._C._functorch.is_batchedtensor(x)
        return x * x.item()

    fn.vectorised = 0
    with pytest.warns(UserWarning, match=f"{__file__}:.* too many different paths"):
        assert_close(vmap(fn)(x), x * x)
    assert fn.vectorised <= 2


def test_heavy_work_after_an_early_branch_stays_vectorised():
    def heavy(x):
        x = branching(x)
        for _ in range(20):
            x = x.sin()
        return x.T

    x, fn = torch.randn(16, 200, 200, generator=torch.Generator().manual_seed(0)), Counted(heavy)
    assert_close(vmap(fn)(x), loop(heavy)(x))
    assert fn.runs <= 4


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_pytrees_keywords_and_dims(chunk_size):
    def fn(pair, *, scale):
        y = branching(pair["x"]) * pair["w"][0] * scale
        return {"y": y, "rest": (y.outer(y)[:2], pair["w"][0], "text")}

    w = torch.tensor(2.0)
    out_dims = {"y": -1, "rest": (1, None, None)}
    mapped = vmap(fn, ({"x": -1, "w": None},), out_dims, chunk_size=chunk_size)
    got = mapped({"x": X.T, "w": [w]}, scale=3)
    y = loop(branching)(X) * 6
    assert_close(got["y"], y.T)
    assert_close(got["rest"][:2], (torch.einsum("bi,bj->ibj", y[:, :2], y), w))
    assert got["rest"][2] == "text"


@pytest.mark.parametrize("transform", [lambda f: f, summed(grad), with_tangent])
def test_a_new_tensor_is_given_lanes_to_be_filled(transform):
    def filling(x):
        y, total = torch.zeros(2, 4, dtype=x.dtype), torch.ones((), dtype=x.dtype)
        row = y[1]
        row[:2] = x[:2]
        total += x.sum()
        return y * total

    fn = Counted(transform(filling))
    assert_close(vmap(fn)(X), loop(transform(filling))(X))
    assert fn.runs == 3


@pytest.mark.parametrize("transform", [lambda f: f, summed(grad), with_tangent])
@pytest.mark.parametrize("value", [lambda x: 0, lambda x: x.sum()])
def test_a_number_assigned_through_a_mask_stays_vectorised(value, transform):
    def masking(x):
        y = x.outer(x)
        y[x > 0] = value(x)
        return y

    fn = Counted(transform(masking))
    assert_close(vmap(fn)(X), loop(transform(masking))(X))
    assert fn.runs == 1


UNBATCHABLE = [
    lambda x: x[x > 0].sum(),
    lambda x: (x > 0).nonzero().sum(),
    lambda x: x.round().unique().mean(),
    lambda x: x.masked_select(x > 0).sum(),
    lambda x: torch.as_tensor(x.numpy().sum()),
    lambda x: torch.linspace(0, 1, 4, dtype=x.dtype).add_(x),
]


@pytest.mark.parametrize("fn", UNBATCHABLE)
@pytest.mark.parametrize("nest", [lambda f: vmap(f, chunk_size=2), lambda f: vmap(vmap(f))])
def test_what_torch_cannot_batch_runs_apart_with_one_warning(fn, nest):
    x = X.view(3, 2, 4)
    mapped = nest(fn)
    is_nested = mapped.__wrapped__ is not fn
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got = mapped(x if is_nested else X)
    assert_close(got, loop(loop(fn))(x) if is_nested else loop(fn)(X))
    (warning,) = caught
    lines, first = inspect.getsourcelines(fn)
    assert warning.filename == __file__
    assert first <= warning.lineno < first + len(lines)
    assert f"{__file__}:{warning.lineno}" in str(warning.message)


@pytest.mark.filterwarnings("ignore:batch_rules.vmap")
@pytest.mark.parametrize(
    "fn",
    [lambda x, n: x[x > 0], lambda x, n: x[:n], lambda x, n: (x, x) if n > 1 else x],
)
def test_results_that_cannot_be_stacked(fn):
    with pytest.raises(RuntimeError, match=r"cannot stack the results: lane \d returned"):
        vmap(fn)(X, N)


@pytest.mark.filterwarnings("ignore:batch_rules.vmap", "ignore::DeprecationWarning")
def test_within_torchscript():
    source = "def fn(x):\n    return x if bool(x.sum() > 0) else x * x[x < 0].sum()\n"
    fn = torch.jit.CompilationUnit(source).fn
    assert_close(vmap(fn)(X), loop(fn)(X))


def test_an_abandoned_run_is_freed_before_the_next_starts():
    @Counted
    def fn(x):
        assert fn.activation() is None
        y = 2 * x
        fn.activation = weakref.ref(y)
        return branching(y)

    fn.activation = lambda: None
    vmap(fn)(X)
    assert fn.runs == 3


def test_an_output_without_a_dim_must_be_common_to_all_lanes():
    with pytest.raises(ValueError, match="out_dims is None for an output that differs"):
        vmap(lambda n: n.item(), out_dims=None)(N)


@pytest.mark.parametrize("catch", [Exception, BaseException])
@pytest.mark.filterwarnings("ignore:batch_rules.vmap")
@pytest.mark.parametrize(
    "risky",
    [branching, lambda x: x * x[x > 0].sum(), lambda x: torch.linalg.cholesky(x[:1, None])[0] * x],
)
def test_a_users_except_sees_what_it_would_in_the_loop(risky, catch):
    def fn(x):
        try:
            return risky(x)
        except catch:
            return torch.zeros_like(x)

    assert_close(vmap(fn)(X), loop(fn)(X))


@pytest.mark.parametrize("kind", [ValueError, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("run", [1, 2, 3])
def test_a_users_exception_is_never_swallowed(kind, run):
    error = kind("vmap: Batching rule of my own")

    @Counted
    def fn(x):
        if fn.runs == run:
            raise error
        return branching(x)

    with pytest.raises(kind) as raised:
        vmap(fn)(X)
    assert raised.value is error


def test_an_invalid_call_raises_what_the_loop_raises():
    with pytest.raises(IndexError, match="out of bounds"):
        vmap(lambda x, n: x[n[None] * 2])(X, N)


@pytest.mark.parametrize(
    ("options", "args"),
    [
        ({"randomness": "any"}, (X,)),
        ({"chunk_size": 0}, (X,)),
        ({"in_dims": 2}, (X,)),
        ({"in_dims": None}, (X,)),
        ({"out_dims": "0"}, (X,)),
        ({"out_dims": None}, (X,)),
        ({"out_dims": (0, 0)}, (X,)),
        ({}, (X, X[:2])),
        ({}, (1,)),
        ({}, ()),
    ],
)
def test_bad_input_gets_torchs_error(options, args):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        torch.vmap(torch.sin, **options)(*args)
    with pytest.raises(stock.type) as ours:
        vmap(torch.sin, **options)(*args)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_an_empty_batch(chunk_size):
    assert vmap(branching, out_dims=1, chunk_size=chunk_size)(X[:0]).shape == (4, 0)


def test_a_loop_that_never_ends_on_an_empty_batch_is_an_error():
    def doubling(x):
        while x < 1:
            x = 2 * x
        return x

    with pytest.raises(RuntimeError, match="empty batch"):
        vmap(doubling)(torch.ones(0))


def test_threads_follow_their_own_lanes_and_torch_vmap_still_refuses():
    everyone_is_inside = threading.Barrier(3, timeout=60)

    def work(mapping, x):
        @Counted
        def fn(x):
            if fn.runs == 1:
                everyone_is_inside.wait()
            return branching(x)

        return mapping(fn)(x)

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work, *job) for job in [(vmap, X), (vmap, -X), (torch.vmap, X)]]
    assert_close(jobs[0].result(), loop(branching)(X))
    assert_close(jobs[1].result(), loop(branching)(-X))
    assert "data-dependent control flow" in str(jobs[2].exception())
