"""One module per family of operators. Importing one declares its rules."""

from batch_rules.registry import RULES
from batch_rules.rules import (  # noqa: F401
    attention,
    checked,
    composite,
    derivatives,
    distances,
    embedding,
    histograms,
    indexing,
    linalg,
    losses,
    normalization,
    pointwise,
    pooling,
    recurrent,
    reductions,
    sampling,
    views,
)

__all__ = ["RULES"]
