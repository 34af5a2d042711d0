"""LSTM, GRU and RNN."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import rand

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_layers_differs_by_lane(kind):
    rnn, x = kind(3, 8, num_layers=2, dropout=0.5), torch.rand(4, 3).expand(2, 4, 3)
    same, different = (vmap(rnn, randomness=mode)(x)[0] for mode in ("same", "different"))
    assert torch.equal(*same)
    assert not torch.equal(*different)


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
