"""The probe: the eager call on one lane that gives a rule its errors and dtype."""

import pytest
import torch
from torch.func import vmap
from torch.utils.flop_counter import FlopCounterMode

from tests.batch_rules.helpers import rand

pytestmark = pytest.mark.usefixtures("rules")


def test_a_dispatch_mode_keeps_the_dtype_repair_and_never_sees_the_probe():
    with FlopCounterMode(display=False) as counter:
        assert vmap(torch.where)(rand(2, 3) > 1, rand(2, 3).float(), rand(2)).dtype is torch.float32
        vmap(torch.matmul)(rand(2, 7, 3), rand(2, 3, 5))
    assert counter.get_total_flops() == 2 * 2 * 7 * 3 * 5
