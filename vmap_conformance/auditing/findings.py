"""What an audit found."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

import torch

import batch_rules
from vmap_conformance.records.options import Options
from vmap_conformance.records.store import SHIPPED, Store
from vmap_conformance.text import plural, printable


@cache
def known_faults() -> dict[str, str]:
    """For each torch function with a fault on record for this release, those faults."""
    store = Store(SHIPPED)
    target = store.nearest(Options().target())
    verdicts = store.read(target) if target else {}
    checks: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for (op, check), verdict in verdicts.items():
        if verdict.status.is_fault:
            checks[_without_variant(op)][verdict.status][check] = None
    return {
        op: "; ".join(f"{status} under {' '.join(names)}" for status, names in by_status.items())
        for op, by_status in checks.items()
    }


def _without_variant(op: str) -> str:
    """`max` for `max.binary`, and `linalg.pinv` for `linalg.pinv.singular`."""
    parts, owner = op.split("."), torch
    for count, part in enumerate(parts, start=1):
        owner = getattr(owner, part, None)  # type: ignore[assignment]
        if not isinstance(owner, ModuleType):
            return ".".join(parts[:count])
    return op


@dataclass(repr=False)
class Findings:
    vmap_calls: int = 0
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)  # by overload and site
    faulty_ops: dict[str, Counter[str]] = field(default_factory=dict)  # calls by op, then site
    verified: int | None = None  # vmap calls recomputed; None if not asked to
    disagreements: dict[str, str] = field(default_factory=dict)  # the first at each site

    def __repr__(self) -> str:
        lines = [f"vmap-conformance audit: {plural(self.vmap_calls, 'vmap call')}", ""]
        lines.append("Fallbacks to the slow loop:" if self.fallbacks else "No fallbacks.")
        for (overload, site), count in self.fallbacks.most_common():
            covered = "covers it" if batch_rules.covers(overload) else "does not cover it"
            lines.append(f"  {overload} at {site}, {plural(count, 'time')}; batch_rules {covered}")
        if self.faulty_ops:
            lines += ["", "Ops with a fault on record (`vmap-conformance explain OP` shows when):"]
        for op, sites in sorted(self.faulty_ops.items()):
            lines += [f"  {op} at {', '.join(sites)}", f"      {known_faults()[op]}"]
        if self.verified is not None:
            verdict = "DISAGREEMENT with the loop:" if self.disagreements else "all agree."
            calls = plural(self.verified, "vmap call")
            lines += ["", f"Recomputed {calls}: {verdict if self.verified else 'none compared.'}"]
            lines += [f"  {site}: {text}" for site, text in self.disagreements.items()]
        return printable("\n".join(lines))
