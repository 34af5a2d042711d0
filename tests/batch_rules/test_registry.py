"""Declaring rules, and which releases need them."""

import pytest
import torch

from batch_rules.registry import Kind, Registry
from batch_rules.rules import RULES


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        (
            "aten::histc",
            lambda x, bins: x,
            r"aten::histc takes \(x, bins\), but the operator takes",
        ),
        ("aten::histc", lambda x, bins, max, min: x, "but the operator takes"),
        ("aten::histc.nothing", lambda *args: None, "aten::histc.nothing is no aten overload"),
        ("histc", lambda *args: None, "histc is no aten overload"),
        ("aten::take", lambda x, index: x, "aten::take already has a rule"),
    ],
)
def test_registration_refuses(name, rule, message):
    registry = Registry()
    registry.register(Kind.BATCHES, "aten::take")(lambda x, index: x)
    with pytest.raises(ValueError, match=message):
        registry.register(Kind.BATCHES, name)(rule)


def test_a_rule_stands_aside_where_torchs_is_right():
    registry = Registry()
    registry.register(Kind.BATCHES, "aten::sin")(lambda x: x)
    registry.register(Kind.BATCHES, "aten::cos", repairs=True, fixed_in=(2, 14))(lambda x: x)
    needed = [[rule.is_needed(release) for release in [(2, 13), (2, 14)]] for rule in registry]
    assert needed == [[False, False], [True, False]]


SUPPORTED_RELEASES = [(2, minor) for minor in range(13, 17)]


def test_no_rule_has_outlived_every_supported_release():
    """Whether torch has filled a gap shows only on the release at hand, so the oldest must tell."""
    is_oldest = torch.__version__.startswith("{}.{}.".format(*SUPPORTED_RELEASES[0]))
    candidates = [rule for rule in RULES if rule.repairs or is_oldest]
    assert [r.name for r in candidates if not any(map(r.is_needed, SUPPORTED_RELEASES))] == []
