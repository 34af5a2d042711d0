"""What an audit found."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import batch_rules
from vmap_conformance.diagnose.recorded_faults import recorded_causes, recorded_name
from vmap_conformance.knowledge.findings import Finding
from vmap_conformance.results.check_names import in_order
from vmap_conformance.results.result import Status
from vmap_conformance.text import plural, printable


class Verification(NamedTuple):
    """What came of verifying one call. If every text is empty, it agreed."""

    disagreement: str = ""
    unverified: str = ""  # why nothing could be compared
    harness_error: str = ""


EMPTY_BATCH = Verification(unverified="the batch has no lanes")


@dataclass(repr=False)
class Findings:
    vmap_calls: int = 0
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)  # by overload and site
    faulty_ops: dict[str, Counter[str]] = field(default_factory=dict)  # calls, by op and site
    verified: int | None = None  # calls of transforms that were compared; None if not asked to
    disagreements: dict[str, str] = field(default_factory=dict)  # the first at each site
    unverified: dict[str, str] = field(default_factory=dict)  # why, by site
    harness_errors: dict[str, str] = field(default_factory=dict)  # by site
    _verified_sites: set[str] = field(default_factory=set)
    _faults: dict[str, dict[Status, set[str]]] = field(default_factory=dict)  # checks, by op
    _causes: dict[str, dict[Finding, None]] = field(default_factory=dict)  # by op

    def add_exposure(
        self, function: str, site: str, faults: Mapping[Status, set[str]], with_rules: bool
    ) -> None:
        op = recorded_name(function)
        called = function.removeprefix("torch.").removeprefix("Tensor.")
        op = op if op.endswith(called.strip("_")) else called
        self.faulty_ops.setdefault(op, Counter())[site] += 1
        for status, checks in faults.items():
            self._faults.setdefault(op, {}).setdefault(status, set()).update(checks)
            causes = recorded_causes(function, status, checks, with_rules)
            self._causes.setdefault(op, {}).update(dict.fromkeys(causes))

    def add_verification(self, site: str, found: Verification) -> None:
        if found.harness_error:
            self.harness_errors.setdefault(site, found.harness_error)
        elif found.unverified:
            # An empty batch casts no doubt on the other calls of its site.
            if found != EMPTY_BATCH or site not in self._verified_sites:
                self.unverified.setdefault(site, found.unverified)
        else:
            self.verified = (self.verified or 0) + 1
            self._verified_sites.add(site)
            if self.unverified.get(site) == EMPTY_BATCH.unverified:
                del self.unverified[site]
            if found.disagreement:
                self.disagreements.setdefault(site, found.disagreement)

    @property
    def ok(self) -> bool:
        """No call disagreed, and every call that was to be verified could be."""
        return not (self.disagreements or self.unverified or self.harness_errors)

    def __repr__(self) -> str:
        lines = [f"vmap-conformance audit: {plural(self.vmap_calls, 'vmap call')}", ""]
        lines.append("Fallbacks to the slow loop:" if self.fallbacks else "No fallbacks.")
        for (overload, site), count in self.fallbacks.most_common():
            covered = "covers it" if batch_rules.covers(overload) else "does not cover it"
            lines.append(f"  {overload} at {site}, {plural(count, 'time')}; batch_rules {covered}")
        if self.faulty_ops:
            lines += [
                "",
                "Faults on record within reach (`vmap-conformance lookup OP` says more):",
            ]
        for op, sites in sorted(self.faulty_ops.items()):
            faults = (f"{s} under {' '.join(in_order(x))}" for s, x in self._faults[op].items())
            lines += [f"  {op} at {', '.join(sites)}", f"      {'; '.join(faults)}"]
            lines += [f"      {cause.advice}" for cause in self._causes[op]]
        if self.verified is not None:
            lines += ["", *self._verification()]
        if self.harness_errors:
            lines += ["", "The audit itself failed, which is a bug of vmap-conformance:"]
            lines += _by_site(self.harness_errors)
        return printable("\n".join(lines))

    def _verification(self) -> list[str]:
        verdict = (
            "DISAGREEMENT:" if self.disagreements else "all agree." if self.ok else "those agree."
        )
        calls = plural(self.verified or 0, "call")
        lines = [f"Recomputed {calls}: {verdict if self.verified else 'none compared.'}"]
        lines += _by_site(self.disagreements)
        return [*lines, *["NOT VERIFIED:"] * bool(self.unverified), *_by_site(self.unverified)]


def _by_site(texts: Mapping[str, str]) -> list[str]:
    return [f"  {site}: {textwrap.indent(text, ' ' * 6).lstrip()}" for site, text in texts.items()]
