"""Views and resizes."""

import pytest
from torch.func import grad, vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import rand

pytestmark = pytest.mark.usefixtures("rules")


def test_a_refusal_says_whose_it_is():
    with pytest.raises(RuntimeError, match="refused by batch_rules"):
        vmap(lambda x: x.clone().as_strided_((2,), (2,)))(rand(2, 4))


def test_nested_lanes_shrink_in_place():
    x = rand(2, 3, 5)
    assert_close(vmap(vmap(lambda x: x.clone().resize_(1, 2)))(x), x[:, :, None, :2])


def test_select_scatter_counts_its_source_once():
    def total(src):
        return vmap(lambda x, s: x.select_scatter(s, 0, 1))(rand(3, 4, 2), src).sum()

    assert grad(total)(rand(3, 2)).tolist() == [[1, 1]] * 3
