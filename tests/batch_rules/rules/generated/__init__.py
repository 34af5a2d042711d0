"""Generators of valid calls, one for each rule. `test_properties.py` batches and spoils them."""

from tests.batch_rules.rules.generated import algebra, arrays, networks
from tests.batch_rules.rules.generated.drawing import GENERATORS, Drawing

__all__ = ["GENERATORS", "Drawing", "algebra", "arrays", "networks"]
