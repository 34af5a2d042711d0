import pytest
import torch

import batch_rules
from vmap_conformance._torch.fallbacks import watching_fallbacks


@pytest.fixture
def rules():
    with batch_rules.enabled():
        yield


@pytest.fixture
def no_fallbacks(rules):
    torch.manual_seed(0)
    with watching_fallbacks() as take_fallbacks:
        yield
        assert not take_fallbacks()
