"""`isin`."""

import pytest
import torch
from torch import tensor
from torch.func import vmap

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.parametrize("copies", [1, 9])
def test_isin_takes_no_nan_for_the_largest_number(copies):
    elements = tensor([[torch.finfo().max, torch.inf, torch.nan]] * 2)
    tests = tensor([[torch.nan, torch.inf] * copies] * 2)
    assert vmap(torch.isin)(elements, tests).tolist() == [[False, True, False]] * 2
