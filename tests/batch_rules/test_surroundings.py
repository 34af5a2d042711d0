"""Rules under tracers, outer autograd and randomness, where a plain vmap would show no fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.func import functional_call, functionalize, grad, jacrev, stack_module_state, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import batch_rules
from tests.batch_rules.test_no_harm import looped, rand


@pytest.fixture(autouse=True)
def rules():
    with batch_rules.enabled():
        yield


def gradient(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).sin().sum(), x)[0]


@pytest.mark.parametrize(
    "run",
    [
        lambda fn, x: functionalize(vmap(fn))(x),
        lambda fn, x: vmap(functionalize(fn))(x),
        lambda fn, x: make_fx(vmap(fn))(x)(x),
    ],
    ids=["functionalize outside", "functionalize inside", "make_fx"],
)
@pytest.mark.parametrize(
    "fn",
    [torch.linalg.lu, lambda x: F.ctc_loss(x[:, None], tensor([[1]]), [3], [1], reduction="sum")],
    ids=["lu", "ctc_loss"],
)
def test_every_output_survives_tracing(run, fn):
    assert_close(run(fn, rand(2, 3, 3)), looped(fn, rand(2, 3, 3)))


def test_every_part_of_a_split_is_returned():
    def last(x, cuts):
        return vmap(lambda x: x.tensor_split(cuts)[2])(x).sum()

    assert grad(last)(rand(2, 4), tensor([1, 3])).tolist() == [[0, 0, 0, 1]] * 2


def test_a_module_may_cast_itself_to_the_dtype_that_it_has():
    layer = nn.Linear(4, 2).double()
    assert_close(jacrev(lambda x: layer.to(x.dtype)(x))(rand(4)), layer.weight)


def test_an_empty_batch_compiles():
    assert torch.compile(vmap(torch.sin), backend="eager", fullgraph=True)(rand(0, 3)).shape[0] == 0


def test_select_scatter_counts_its_source_once():
    def total(src):
        return vmap(lambda x, s: x.select_scatter(s, 0, 1))(rand(3, 4, 2), src).sum()

    assert grad(total)(rand(3, 2)).tolist() == [[1, 1]] * 3


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_an_rnn_without_lanes_draws_as_vmap_is_told(randomness):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        rnn = nn.GRU(2, 8, num_layers=2, dropout=0.5).double()
        lanes = vmap(lambda _: rnn(rand(3, 2))[0], randomness=randomness)(rand(2))
    assert torch.equal(*lanes) == (randomness == "same")


def test_an_ensemble_of_wide_lstms():
    models, x = [nn.LSTM(2, 80) for _ in range(2)], rand(3, 2).float()
    outputs = vmap(lambda p: functional_call(models[0], p, x)[0])(stack_module_state(models)[0])
    assert_close(outputs, torch.stack([model(x)[0] for model in models]))


def test_a_sequence_of_only_padding_has_the_loops_gradient():
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    layer.double().eval().requires_grad_(False)
    masks = tensor([[[False, True]], [[True, True]]])

    def encode(x, mask):
        return layer(x, src_key_padding_mask=mask)

    assert_close(
        gradient(lambda x: vmap(encode)(x, masks), rand(2, 1, 2, 4)),
        gradient(lambda x: looped(encode, x, masks), rand(2, 1, 2, 4)),
    )


def test_an_infinite_padding_row_stays_out_of_gradients():
    def total(factors):
        table, bag = tensor([[2.0], [torch.inf]]), tensor([[0, 1]])
        return F.embedding_bag(bag, table, mode="sum", per_sample_weights=factors, padding_idx=1)

    assert vmap(grad(lambda x: total(x).sum()))(torch.ones(2, 1, 2)).tolist() == [[[2, 0]]] * 2


@pytest.mark.parametrize("copies", [1, 9])
def test_isin_takes_no_nan_for_the_largest_number(copies):
    elements = tensor([[torch.finfo().max, torch.inf, torch.nan]] * 2)
    tests = tensor([[torch.nan, torch.inf] * copies] * 2)
    assert vmap(torch.isin)(elements, tests).tolist() == [[False, True, False]] * 2


def test_nested_lanes_shrink_in_place():
    x = rand(2, 3, 5)
    assert_close(vmap(vmap(lambda x: x.clone().resize_(1, 2)))(x), x[:, :, None, :2])


class LargestResult(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        for y in output if isinstance(output, tuple | list) else [output]:
            if isinstance(y, torch.Tensor):
                self.bytes = max(self.bytes, y.untyped_storage().nbytes())
        return output


@pytest.mark.parametrize(
    ("fn", "batch", "shared"),
    [
        (
            lambda q, k: F.scaled_dot_product_attention(q, k, k),
            rand(4, 2, 1, 2, 8),
            rand(2, 1, 300, 8),
        ),
        (lambda index, x: x.take(index), tensor([[0], [7], [7], [9]]), rand(5000)),
        (lambda x, w: F.bilinear(x, x, w), rand(4, 2, 40), rand(40, 40, 40)),
    ],
    ids=["attention", "take", "bilinear"],
)
def test_the_gradient_of_a_shared_operand_is_not_held_for_every_lane(fn, batch, shared):
    with LargestResult() as largest:
        got = gradient(lambda x: vmap(fn, (0, None))(batch, x), shared)
    assert largest.bytes == shared.nbytes
    assert_close(got, gradient(lambda x: torch.stack([fn(lane, x) for lane in batch]), shared))
