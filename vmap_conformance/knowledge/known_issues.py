"""The one table of what is already known: torch's refusals, the findings, and users' notes."""

from collections.abc import Iterable
from functools import cache

from vmap_conformance.knowledge.findings import SHIPPED_FINDINGS, Finding, Match, read_findings
from vmap_conformance.knowledge.issue import KnownIssue, Obstacle, as_clause
from vmap_conformance.knowledge.notes import Notes, read_notes
from vmap_conformance.knowledge.pitfalls import PITFALLS
from vmap_conformance.knowledge.refusals import REFUSALS
from vmap_conformance.knowledge.repro_script import script_of
from vmap_conformance.results.result import Verdict
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import DEFAULT_DTYPE

# The reason codes that blame torch.func as a whole, and not the op.
LIMITATIONS = frozenset(["custom-op-grad", "custom-op-zero-tangent", "unbatched-output"])


class KnownIssues:
    """Finds issues by id, by the result that they explain, or by an error message.

    >>> known_issues().by_id["no-derivative"].workaround
    'Write the op out with differentiable ones.'
    """

    def __init__(
        self, findings: Iterable[Finding] = (), preamble: str = "", notes: Notes | None = None
    ) -> None:
        self.findings = {finding.id: finding for finding in findings}
        self.by_id: dict[str, KnownIssue] = {**{r.id: r for r in REFUSALS}, **self.findings}
        self.preamble = preamble
        self.notes = notes or Notes({})
        self._matches_for = cache(self._find_matches)

    def _find_matches(self, op: str) -> list[tuple[Finding, Match]]:
        found = [(f, m) for f in self.findings.values() for m in f.matches if m.has_op(op)]
        return sorted(found, key=lambda pair: not pair[0].ordinary)

    def behind(
        self, op: str, check: str, verdict: Verdict, dtype: str = DEFAULT_DTYPE
    ) -> tuple[Finding, ...]:
        """The root causes of a result, ordinary ones first. Only a fault has any."""
        if not verdict.status.is_fault:
            return ()
        found = (f for f, match in self._matches_for(op) if match.has_result(check, verdict, dtype))
        return tuple(dict.fromkeys(found))

    def quoted_in(self, text: str) -> tuple[Obstacle | None, list[Finding]]:
        """The pitfall or refusal whose error is in the text, and the findings that can raise it."""
        obstacle = next((each for each in (*PITFALLS, *REFUSALS) if each.is_quoted_in(text)), None)
        return obstacle, [f for f in self.findings.values() if f.is_quoted_in(text)]

    def script(self, finding: Finding) -> str:
        """The finding's repro as a whole program."""
        return script_of(finding.repro, self.preamble)


@cache
def known_issues() -> KnownIssues:
    """What is known of torch itself."""
    return KnownIssues(*read_findings(SHIPPED_FINDINGS))


def known_issues_of(store: Store) -> KnownIssues:
    """With the store's notes. A library's own ops get no findings, even if named as torch's."""
    shipped = KnownIssues() if store.own_ops else known_issues()
    return KnownIssues(shipped.findings.values(), shipped.preamble, read_notes(store.folders))


def limitation_text(code: str) -> str:
    """The detail of a result with this reason code, as one line of plain text.

    >>> limitation_text("does-not-compile")
    'the op does not compile even without a transform'
    """
    return as_clause(known_issues().by_id[code].summary).replace("`", "")
