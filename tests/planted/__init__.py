"""Batching rules with planted faults, each beside its correct twin. Load with `--import`."""

from tests.planted import corners, derivatives, rules  # noqa: F401
from tests.planted.kit import PLANTED

__all__ = ["PLANTED"]
