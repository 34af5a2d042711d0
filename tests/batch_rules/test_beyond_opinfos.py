"""Rules, and options of rules, that no OpInfo reaches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import jvp, vjp, vmap

import batch_rules
from vmap_conformance import check
from vmap_conformance.transforms.forms import loop

aten = torch.ops.aten


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def bag(**options):
    def call(weight, indices):
        return F.embedding_bag(indices, weight, torch.tensor([0, 2, 2]), **options)

    return call, lambda: (rand(6, 3), torch.randint(6, (5,)))


CALLS = {
    "bincount": (lambda x: x.bincount(minlength=6), lambda: torch.randint(6, (9,))),
    "weighted bincount": (
        lambda x, w: x.bincount(w, minlength=6),
        lambda: (torch.randint(6, (9,)), rand(9)),
    ),
    "padded bag": bag(mode="mean", padding_idx=1),
    "bag with an empty one": bag(mode="max"),
    "ctc with lists": (
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y, [5, 4], [2, 1]),
        lambda: (rand(5, 2, 4), torch.randint(1, 4, (2, 2))),
    ),
    "raw ctc": (
        lambda x, y: aten._ctc_loss(x.log_softmax(-1), y, [5], [2])[0],
        lambda: (rand(5, 1, 4), torch.randint(1, 4, (1, 2))),
    ),
    "histogramdd with one count": (lambda x: torch.histogramdd(x, 3)[0], lambda: rand(7, 2)),
    "squeeze_copy of two dims": (lambda x: torch.squeeze_copy(x, (0, -1)), lambda: rand(1, 3, 1)),
    "matrix_rank with tol": (torch.linalg.matrix_rank, lambda: (rand(3, 3), rand())),
    "lerp_": (lambda x, y: (x * y).lerp_(x, y), lambda: (rand(3), rand(3))),
    "pinv": (torch.linalg.pinv, lambda: (rand(3, 2), rand() * 1e-3)),
    "fractional pool": (
        lambda x, r: F.fractional_max_pool3d(x, 2, output_size=2, _random_samples=r.detach()),
        lambda: (rand(1, 2, 4, 4, 4), rand(1, 2, 3)),
    ),
    "flash attention with strided rows": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, q[..., :2] > 0.1, scale=0.3),
        lambda: (rand(1, 2, 3, 4), rand(1, 2, 2, 4)),
    ),
}
NOT_DIFFERENTIABLE = dict.fromkeys(["vmap_grad", "grad_vmap", "jacrev"], "untested")
# Plain autograd refuses these too.
NO_FORMULA = {"vmap_grad": "unsupported", "grad_vmap": "untested", "jacrev": "unsupported"}
SHORTFALLS = {
    "bincount": NOT_DIFFERENTIABLE,
    "matrix_rank with tol": NOT_DIFFERENTIABLE,
    "weighted bincount": NO_FORMULA,
    "histogramdd with one count": NO_FORMULA,
}


@pytest.fixture(autouse=True)
def rules():
    with batch_rules.enabled():
        yield


@pytest.mark.parametrize("name", CALLS)
def test_conforms(name):
    checks = ["vmap", "vmap_nested", "vmap_grad", "grad_vmap", "jacrev"]
    report = check(*CALLS[name], checks=checks, allow_fallback=False)
    wanted = dict.fromkeys(checks, "pass") | SHORTFALLS.get(name, {})
    assert {check: entry.status for check, entry in report.items()} == wanted, report


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_layers_differs_by_lane(kind):
    rnn, x = kind(3, 8, num_layers=2, dropout=0.5), torch.rand(4, 3).expand(2, 4, 3)
    same, different = (vmap(rnn, randomness=mode)(x)[0] for mode in ("same", "different"))
    assert torch.equal(*same)
    assert not torch.equal(*different)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x.index_reduce(0, i, x[:1], "amax"),
        lambda x, i: x.take(i),
        lambda x, i: x.put(i, x[:1]),
        lambda x, i: x.index_fill(0, i, x[0]),
        lambda x, i: F.embedding(i, x[:, None]),
        lambda x, i: F.embedding(-i.int(), x[:, None]),
    ],
)
def test_an_index_cannot_reach_into_the_next_lane(call):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        vmap(call)(rand(3, 4), torch.tensor([[0], [4], [0]]))


def test_every_table_of_an_ensemble_keeps_its_padding_row():
    def look_up(table, indices):
        return F.embedding(indices, table, padding_idx=1)

    tables, indices = rand(2, 3, 1), torch.tensor([[0, 1, 1], [2, 1, 2]])
    rows, pull_back = vjp(lambda tables: vmap(look_up)(tables, indices), tables)
    assert torch.equal(rows, loop(look_up, (0, 0))(tables, indices))
    assert pull_back(torch.ones_like(rows))[0][..., 0].tolist() == [[1, 0, 0], [0, 0, 2]]


def test_grid_sample_has_forward_mode_and_keeps_its_values():
    image, grid = rand(1, 2, 4, 5), 3 * rand(1, 3, 3, 2) - 1.5

    def sample(grid):
        return F.grid_sample(image, grid, "bicubic", "reflection", align_corners=False)

    torch.testing.assert_close(jvp(sample, (grid,), (grid,))[0], sample(grid))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize(
    "shapes", [((3, 3, 3), (3, 3)), ((2, 5, 3), (2, 5)), ((4, 2), (4,)), ((4, 4, 3), (4, 5))]
)
def test_lstsq_of_vectors_or_a_shared_matrix(shapes, in_dims):
    def lstsq(a, b):
        return torch.linalg.lstsq(a, b, driver="gels")[:2]

    torch.manual_seed(0)
    batches = [torch.rand(3, *shape).double() for shape in shapes]
    args = [x[0] if dim is None else x for x, dim in zip(batches, in_dims)]
    with batch_rules.enabled():
        got = torch.vmap(lstsq, in_dims)(*args)
    torch.testing.assert_close(got, loop(lstsq, in_dims)(*args))
