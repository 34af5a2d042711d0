"""One module per family of operators. Importing one declares its rules."""

import importlib
import pkgutil

from batch_rules.registry import RULES

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["RULES"]
