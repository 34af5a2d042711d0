"""The root causes of torch's faults: the schema of findings.toml, and its reader."""

import re
import tomllib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.knowledge.issue import KnownIssue
from vmap_conformance.results.check_names import matching
from vmap_conformance.results.result import Status, Verdict
from vmap_conformance.results.stanzas import read_text
from vmap_conformance.results.target import DTYPES

SHIPPED_FINDINGS = Path(__file__).with_name("findings.toml")
# The kinds of finding, worst first, each with its heading in the manual.
KINDS = {
    "memory": "Memory errors",
    "values": "Wrong values under vmap",
    "derivative": "Wrong derivatives",
    "shape": "Wrong shapes and dtypes",
    "accepts": "Invalid calls accepted",
    "error": "Errors where the loop works",
    "test-op": "In torch's own test ops",
}
_FAULTS = [status.value for status in Status if status.is_fault]

Text = Annotated[str, msgspec.Meta(pattern=r"\S")]


class Words(tuple[str, ...]):
    """A list that the file gives as one string, split at spaces and commas."""


class Match(msgspec.Struct, forbid_unknown_fields=True):
    """A set of faulty results. If `statuses`, `reasons` or `dtypes` is left out, any will do."""

    ops: Words  # names and globs
    checks: Words
    statuses: Words = Words()
    reasons: Words = Words()  # a result needs one of these codes
    dtypes: Words = Words()

    def __post_init__(self) -> None:
        self.checks = Words(check for glob in self.checks for check in matching(glob.lower()))
        self.statuses = _among(_FAULTS, self.statuses, "fault")
        self.reasons = Words(map(str.lower, self.reasons))
        self.dtypes = _among(DTYPES, self.dtypes, "dtype")

    def has_op(self, op: str) -> bool:
        return any(fnmatchcase(op, name) if "*" in name else op == name for name in self.ops)

    def has_result(self, check: str, verdict: Verdict, dtype: str) -> bool:
        return (
            check in self.checks
            and verdict.status in (self.statuses or _FAULTS)
            and (not self.reasons or any(c in self.reasons for c in verdict.reason.lower().split()))
            and (not self.dtypes or dtype in self.dtypes)
        )


class Finding(KnownIssue, kw_only=True, forbid_unknown_fields=True):
    """One root cause. docs/architecture.md describes the fields."""

    title: Text
    summary: str = ""  # the title, unless the file gives one
    kind: str
    calls: str
    what: Text
    when: Text
    workaround: Text
    repro: Text
    matches: Annotated[tuple[Match, ...], msgspec.Meta(min_length=1)]
    errors: tuple[Text, ...] = ()
    upstream: Words = Words()
    overloads: Words = Words()  # whose rule or formula is at fault
    source: str = ""  # where that is in torch's source
    repro_op: str = ""  # the op that the repro calls; empty if it defines an example of its own
    hardware: str = ""  # where it was seen, if other machines take a kernel that may be right

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", self.id):
            raise ValueError("an id is made of lower-case letters, digits and hyphens")
        if strange := [url for url in self.upstream if not url.startswith("https://")]:
            raise ValueError(f"`upstream` takes https:// addresses, not {strange[0][:60]!r}")
        (self.kind,) = _among(KINDS, [self.kind], "kind")
        (self.calls,) = _among(["ordinary", "corner"], [self.calls], "kind of calls")
        self.summary = self.summary or self.title
        self.when += f" It was seen on {self.hardware}." * bool(self.hardware)
        named = {name for match in self.matches for name in match.ops}
        if not self.repro_op and len(named) == 1 and "*" not in min(named):
            self.repro_op = min(named)
        if self.repro_op and not any(match.has_op(self.repro_op) for match in self.matches):
            raise ValueError(f"`repro_op` is {self.repro_op[:60]!r}, which no match names")
        for field in ("title", "summary", "what", "when", "workaround", "source"):
            setattr(self, field, _one_line(getattr(self, field)))
        self.errors = tuple(map(_one_line, self.errors))
        self.repro = _code(self.repro)

    @property
    def ordinary(self) -> bool:
        """Whether calls with everyday arguments can trigger it, rather than only corner cases."""
        return self.calls == "ordinary"

    @property
    def is_silent(self) -> bool:
        """Whether it can give a wrong result with no error and no crash."""
        statuses = {status for match in self.matches for status in match.statuses or _FAULTS}
        return self.kind != "error" and bool(statuses & {Status.WRONG, Status.ACCEPTS})

    @property
    def reach(self) -> str:
        return "ordinary calls" if self.ordinary else "corner case"

    @property
    def advice(self) -> str:
        return f"{self.title} [{self.id}]. When: {self.when} Workaround: {self.workaround}"

    def is_quoted_in(self, text: str) -> bool:
        return any(part.lower() in text.lower() for part in self.errors)


def read_findings(path: Path) -> tuple[list[Finding], str]:
    """The findings, and the preamble: the imports and helpers that their repros share."""
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    preamble = _validated(tables.pop("preamble", ""), str, f"{path}: preamble")
    if not tables:
        raise UsageError(f"{path}: it holds no finding")
    findings = []
    for name, table in tables.items():
        entry = f"{path}: [{name[:60]}]"
        findings.append(_validated(_validated(table, dict, entry) | {"id": name}, Finding, entry))
    return findings, _code(preamble)


def _validated(value: object, schema: type, entry: str) -> Any:
    try:
        return msgspec.convert(value, schema, dec_hook=_decode_words)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", "`")
        if field := re.search("unknown field `(.*?)`", cause):
            owner = Match if " - at `matches" in cause else Finding
            cause = str(unknown("field", field[1][:60], owner.__struct_fields__))
        raise UsageError(f"{entry}: {cause}") from None


def _decode_words(_: type, value: object) -> Words:
    if isinstance(value, str) and (words := value.replace(",", " ").split()):
        return Words(words)
    raise ValueError(f"expected words in quotes, not {value!r:.60}")


def _among(known: Collection[str], words: Iterable[str], kind: str) -> Words:
    lowered = Words(word.strip().lower() for word in words)
    for word in lowered:
        if word not in known:
            raise unknown(kind, word[:60], known)
    return lowered


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _code(text: str) -> str:
    return "".join(f"{line.rstrip()}\n" for line in text.strip().split("\n"))
