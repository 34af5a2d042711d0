"""Pooling."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap
from torch.testing import assert_close

from tests.batch_rules.helpers import looped

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.usefixtures("no_fallbacks")
def test_global_pooling_of_tokens():
    def pool(x):
        return F.adaptive_avg_pool1d(x.mT, 1)

    x = torch.rand(3, 2, 5, 4)
    assert_close(vmap(pool)(x), looped(pool, x))
