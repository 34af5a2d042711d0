"""Embeddings and embedding bags."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.func import functionalize, grad, vjp, vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import rand, uniform
from vmap_conformance.transforms.forms import loop

pytestmark = pytest.mark.usefixtures("rules")


def test_every_table_of_an_ensemble_keeps_its_padding_row():
    def look_up(table, indices):
        return F.embedding(indices, table, padding_idx=1)

    tables, indices = uniform(2, 3, 1), torch.tensor([[0, 1, 1], [2, 1, 2]])
    rows, pull_back = vjp(lambda tables: vmap(look_up)(tables, indices), tables)
    assert torch.equal(rows, loop(look_up, (0, 0))(tables, indices))
    assert pull_back(torch.ones_like(rows))[0][..., 0].tolist() == [[1, 0, 0], [0, 0, 2]]


def test_pending_writes_are_not_read():
    def lookup(table):
        indices = torch.full((1, 1), 50)
        return F.embedding_bag(indices.zero_(), table)

    assert_close(functionalize(lookup)(rand(2, 3)), lookup(rand(2, 3)))


def test_a_tie_in_a_bag_gives_its_gradient_to_the_first_row():
    def largest(table):
        return F.embedding_bag(tensor([[1, 0]]), table, mode="max").sum()

    assert vmap(grad(largest))(torch.ones(2, 2, 1)).flatten().tolist() == [0, 1, 0, 1]


def test_an_infinite_padding_row_stays_out_of_gradients():
    def total(factors):
        table, bag = tensor([[2.0], [torch.inf]]), tensor([[0, 1]])
        return F.embedding_bag(bag, table, mode="sum", per_sample_weights=factors, padding_idx=1)

    assert vmap(grad(lambda x: total(x).sum()))(torch.ones(2, 1, 2)).tolist() == [[[2, 0]]] * 2
