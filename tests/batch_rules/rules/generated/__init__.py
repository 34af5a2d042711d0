"""Generators of valid calls, one for each rule, for `test_generated_calls.py`."""

from tests.batch_rules.rules.generated import algebra, arrays, networks
from tests.batch_rules.rules.generated.drawing import GENERATORS, Drawing

__all__ = ["GENERATORS", "Drawing", "algebra", "arrays", "networks"]
