"""Functions and modules as users really write them."""

import copy
import random
import threading
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from tests.planted.functions import rand, reverses_lanes, right_cube
from vmap_conformance import check

X = rand(4, dtype=torch.float32)
FEW = "vmap,grad,vmap_grad"


@dataclass(frozen=True)
class Box:
    value: object
    scale: float = 2.0


def statuses(fn, args, checks=FEW, **options):
    return {entry.status for entry in check(fn, args, checks=checks, **options).values()}


@pytest.mark.parametrize(("fn", "status"), [(right_cube, "pass"), (reverses_lanes, "wrong")])
def test_dataclasses_are_opened(fn, status):
    def takes(box, y):
        return fn(box.value[0].value) * box.scale + y

    assert statuses(takes, (Box([Box(X)]), X), "vmap") == {status}
    assert statuses(lambda x: (x + 1, Box(fn(x))), (X,), "vmap") == {status}


def test_a_tensor_out_of_reach_is_an_error():
    hidden = SimpleNamespace(inner={"value": X})
    with pytest.raises(ValueError, match=r"argument 0 .* inside a SimpleNamespace"):
        check(lambda box, y: box.inner["value"] + y, (hidden, X))
    with pytest.raises(ValueError, match="returns a tensor inside a SimpleNamespace"):
        check(lambda x: (x + 1, SimpleNamespace(value=x)), (X,))
    assert statuses(lambda box, y: box.inner["value"] + y, (hidden, X), unbatched=[0]) == {"pass"}


@pytest.mark.parametrize("draw", [random.random, lambda: random.random() < 0.5, count().__next__])
def test_a_function_that_is_not_repeatable_is_an_error(draw):
    with pytest.raises(ValueError, match="is not repeatable"):
        check(lambda x: x * draw(), (X,))


def test_a_numpy_generator_is_left_as_it_was():
    generator = numpy.random.default_rng(0)
    with pytest.raises(ValueError, match="is not repeatable"):
        check(lambda x: x * generator.random(), (X,))
    assert generator.random() == numpy.random.default_rng(0).random()


def test_unused_buffers_change_nothing():
    module = nn.Linear(4, 3)
    for name in "abc":
        module.register_buffer(name, torch.rand(2))
    assert statuses(module, (X,), "vmap") == {"pass"}


class Locked(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.lock = threading.Lock()


class Uncopyable(nn.BatchNorm1d):
    def __deepcopy__(self, memo):
        raise TypeError("no copies")


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total = self.total + 1
        return super().forward(x) * self.calls * self.total


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(3),
        lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
        Locked,
        Counting,
    ],
)
def test_awkward_modules_are_checked(make):
    torch.manual_seed(0)
    module = make()
    kind, attributes = type(module), dict(vars(module))
    report = check(module, (X,))
    assert report["vmap"].cases and report["grad"].cases, report
    assert report["grad"].status in ("pass", "unsupported"), report
    assert type(module) is kind
    assert all(vars(module)[name] is value for name, value in attributes.items())


@pytest.mark.parametrize(
    "reach",
    [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)],
    ids=["as is", "bound", "closure"],
)
@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(4), lambda: Uncopyable(4), Counting])
def test_a_module_is_left_as_it_was(make, reach):
    module = make()
    before = copy.deepcopy(module.state_dict())
    check(reach(module), (rand(5, 4, dtype=torch.float32),), checks=FEW)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert getattr(module, "calls", 0) == 0


def test_a_generator_is_followed_and_left_as_it_was():
    generator = torch.Generator().manual_seed(5)
    before = generator.get_state()

    def noisy(x, generator=generator):
        return x * torch.rand(x.shape, generator=generator)

    assert statuses(noisy, (X,), "grad,vmap_random") == {"pass"}
    assert statuses(noisy, (X, generator), "grad,vmap_random") == {"pass"}
    assert statuses(noisy, (X,), "vmap") == {"unsupported"}  # it needs `randomness`
    assert statuses(lambda x: noisy(reverses_lanes(x)), (X,), "vmap") == {"wrong"}
    assert torch.equal(generator.get_state(), before)


def test_a_modules_parameters_keep_their_shapes():
    seen = set()

    class Spy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(3, 4))

        def forward(self, x):
            seen.add(self.weight.shape)
            return reverses_lanes(x * self.weight)

    assert not check(Spy(), (X,), isolate=False).ok
    assert seen == {(3, 4)}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e5m2", "uint16", "uint64", "complex32", "bool", "int8"]
)
def test_unusual_dtypes(name):
    x = torch.tensor([0.0, 1.0, 2.0, 4.0, 0.0]).to(getattr(torch, name))
    assert check(lambda x: x.clone(), (x,))["vmap"].status == "pass"
    stale = (
        reverses_lanes
        if name in ("bool", "int8")
        else lambda x: reverses_lanes(x.cfloat()).to(x.dtype)
    )
    assert check(stale, (x,))["vmap"].status == "wrong"


def test_a_tensor_without_values_is_an_error():
    with pytest.raises(ValueError, match="is a meta tensor"):
        check(torch.sin, (X.to("meta"),))


def with_cond(x):
    return torch.cond(x.sum() > 3, torch.sin, torch.cos, (x,))


def with_while_loop(x):
    return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x))


@pytest.mark.parametrize("fn", [with_cond, torch.compile(lambda x: x.sin(), backend="aot_eager")])
def test_functions_that_run_on_dynamo(fn):
    assert statuses(fn, (X,), "vmap,backward") == {"pass"}
    assert statuses(lambda x: fn(reverses_lanes(x)), (X,), "vmap") == {"wrong"}


def test_what_vmap_cannot_do_with_a_higher_order_op_is_a_verdict():
    entry = check(with_while_loop, (X,), checks="vmap")["vmap"]
    assert entry.status != "untested"


def test_a_rule_on_a_library_op_is_the_authors_own():
    with torch.library._scoped_library("conformance_library", "FRAGMENT") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: 2 * x, "CPU")
        op = torch.ops.conformance_library.double
        torch.library.register_vmap(
            op.default, lambda info, dims, x: ((2 * x).double(), dims[0]), lib=library
        )
        entry = check(op, (rand(4),), checks="vmap*")["vmap_dtypes"]
    assert (entry.fails, entry.is_torch_limitation) == (True, False)


def test_a_function_may_use_vmap_itself():
    assert statuses(torch.vmap(torch.sin), (X,)) == {"pass"}


def test_flex_attention_gets_a_verdict():
    from torch.nn.attention.flex_attention import flex_attention

    x = rand(1, 1, 4, 16, dtype=torch.float32)
    entry = check(lambda x: flex_attention(x, x, x), (x,), checks="vmap_nested")["vmap_nested"]
    assert entry.status != "untested"


def test_resized_buffers_and_nested_attributes_are_left_as_they_were():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(0))
            self.stats = SimpleNamespace(calls=0, by_name={"sizes": []})

        def forward(self, x):
            self.seen.resize_(3).fill_(1)
            self.stats.calls += 1
            self.stats.by_name["sizes"].append(x.shape)
            return 2 * x

    module = Observer()
    assert statuses(module.forward, (X,), "vmap") == {"pass"}
    assert (module.seen.shape, vars(module.stats)) == ((0,), {"calls": 0, "by_name": {"sizes": []}})
