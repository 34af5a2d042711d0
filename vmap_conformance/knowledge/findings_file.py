"""Reads findings.toml, whose format is described at its top."""

import re
import tomllib
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from vmap_conformance.errors import UsageError, unknown
from vmap_conformance.knowledge.findings import KINDS, Finding, Findings, Match
from vmap_conformance.results.check_names import matching
from vmap_conformance.results.result import Status
from vmap_conformance.results.stanzas import read_text
from vmap_conformance.results.target import DTYPES

SHIPPED_FINDINGS = Path(__file__).with_name("findings.toml")
_PROSE = ("title", "what", "when", "workaround")
_FIELDS = (*_PROSE, "kind", "calls", "repro", "matches", "errors", "upstream")
_FAULTS = [status.value for status in Status if status.is_fault]


@cache
def shipped_findings() -> Findings:
    return read_findings(SHIPPED_FINDINGS)


def read_findings(path: Path) -> Findings:
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    preamble = tables.pop("preamble", "")
    if not isinstance(preamble, str):
        raise UsageError(f"{path}: 'preamble' must be text")
    findings = []
    for name, table in tables.items():
        try:
            findings.append(_finding(name, table))
        except UsageError as cause:
            raise UsageError(f"{path}: [{name[:60]}]: {cause}") from None
    if not findings:
        raise UsageError(f"{path}: it holds no finding")
    return Findings(_code(preamble), findings)


def _finding(name: str, table: Any) -> Finding:
    _require_table(table, _FIELDS, "a finding")
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise UsageError("an id is made of lower-case letters, digits and hyphens")
    matches = table.get("matches")
    if not (isinstance(matches, list) and matches):
        raise UsageError(f"it needs at least one [[{name}.matches]], with ops and checks")
    upstream = _words(table, "upstream")
    if strange := [address for address in upstream if not address.startswith("https://")]:
        raise UsageError(f"'upstream' takes https:// addresses, not {strange[0][:60]!r}")
    errors = table.get("errors", [])
    if not (isinstance(errors, list) and all(isinstance(e, str) and e.strip() for e in errors)):
        raise UsageError("'errors' must be a list of texts")
    return Finding(
        id=name,
        kind=_choice(table, "kind", KINDS),
        ordinary=_choice(table, "calls", ["ordinary", "corner"]) == "ordinary",
        repro=_code(_text(table, "repro")),
        matches=tuple(_match(number, each) for number, each in enumerate(matches, start=1)),
        errors=tuple(" ".join(error.split()) for error in errors),
        upstream=upstream,
        **{field: " ".join(_text(table, field).split()) for field in _PROSE},
    )


def _match(number: int, table: Any) -> Match:
    try:
        _require_table(table, Match._fields, "a match")
        for field in ("ops", "checks"):
            _text(table, field)
        return Match(
            ops=_words(table, "ops"),
            checks=frozenset(c for word in _words(table, "checks") for c in matching(word.lower())),
            statuses=frozenset(map(Status, _choices(table, "statuses", "fault", _FAULTS))),
            reasons=frozenset(map(str.lower, _words(table, "reasons"))),
            dtypes=frozenset(_choices(table, "dtypes", "dtype", DTYPES)),
        )
    except UsageError as cause:
        raise UsageError(f"match {number}: {cause}") from None


def _require_table(table: Any, fields: Collection[str], what: str) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"{what} must be a table of fields, not {table!r:.60}")
    for field in table:
        if field not in fields:
            raise unknown("field", field[:60], fields)


def _text(table: dict[str, Any], field: str) -> str:
    if field not in table:
        raise UsageError(f"{field!r} is missing")
    if not (isinstance(table[field], str) and table[field].replace(",", "").strip()):
        raise UsageError(f"{field!r} must be text in quotes, not {table[field]!r:.60}")
    return table[field]


def _words(table: dict[str, Any], field: str) -> tuple[str, ...]:
    return tuple(_text(table, field).replace(",", " ").split()) if field in table else ()


def _choice(table: dict[str, Any], field: str, known: Collection[str]) -> str:
    value = _text(table, field).strip().lower()
    if value not in known:
        raise UsageError(f"{field!r} is one of {', '.join(known)}, not {value[:60]!r}")
    return value


def _choices(table: dict[str, Any], field: str, kind: str, known: Collection[str]) -> list[str]:
    words = [word.lower() for word in _words(table, field)]
    for word in words:
        if word not in known:
            raise unknown(kind, word[:60], known)
    return words


def _code(text: str) -> str:
    return "".join(f"{line.rstrip()}\n" for line in text.strip().split("\n"))
