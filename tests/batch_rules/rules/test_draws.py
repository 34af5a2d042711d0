"""Ops that draw random numbers."""

import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.usefixtures("no_fallbacks")
def test_a_dropout_mask_that_lanes_share_is_boolean():
    drop = vmap(lambda x: torch.native_dropout(x, 0.5, True), randomness="same")
    output, mask = drop(torch.ones(2, 9))
    assert_close(mask, output != 0)


@pytest.mark.usefixtures("no_fallbacks")
def test_a_dirichlet_draw_of_one_class_is_certain():
    assert_close(
        vmap(torch._sample_dirichlet, randomness="different")(torch.ones(3)), torch.ones(3)
    )
