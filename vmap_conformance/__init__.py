"""Checks torch.vmap and the torch.func derivatives against plain loops, op by op."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vmap_conformance.version import __version__

if TYPE_CHECKING:
    from vmap_conformance.api.auditing.audit import audit
    from vmap_conformance.api.check import assert_conforms, check
    from vmap_conformance.api.report import Report
    from vmap_conformance.sweep.suite import conformance_suite

__all__ = ["Report", "__version__", "assert_conforms", "audit", "check", "conformance_suite"]

# Loaded on first use, so that the pytest plugin and the tables import no torch.
_MODULES = {
    "Report": "api.report",
    "assert_conforms": "api.check",
    "audit": "api.auditing.audit",
    "check": "api.check",
    "conformance_suite": "sweep.suite",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
