"""Looks up private torch names, so that one that has moved gives a one-line error."""

from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

from vmap_conformance.errors import HarnessError


def private(module: str, name: str) -> Any:
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError) as error:
        raise HarnessError(
            f"torch {torch.__version__} lacks {module}.{name}, which vmap-conformance needs "
            f"({error})"
        ) from None
