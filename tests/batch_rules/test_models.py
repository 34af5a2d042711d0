import pytest

import batch_rules
from tests.batch_rules.zoo import MODELS, USES, status

NO_FORWARD_MODE = {"ctc"}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("model", MODELS)
def test_model(model, use):
    is_refused = model in NO_FORWARD_MODE and use in ("jacfwd", "hessian")
    with batch_rules.enabled():
        assert status(model, use) == ("raises" if is_refused else "pass")
