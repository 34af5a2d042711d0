"""The shipped findings against the expect files, and the reading of such a file."""

import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from tests.slow.clean_process import clean_processes
from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge.affected_targets import Presence, affected_targets
from vmap_conformance.knowledge.findings import Match, Words, read_findings
from vmap_conformance.knowledge.known_issues import KnownIssues, known_issues
from vmap_conformance.knowledge.names import shipped_index
from vmap_conformance.results.check_names import DEFAULT_CHECKS
from vmap_conformance.results.result import Status, Verdict
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target, installed_torch, minor_version

ROOT = Path(__file__).parents[2]
ENTRY = """
[roll-zero-dim]
title = "`roll` rolls the lanes"
kind = "values"
calls = "corner"
what = \"""
It takes the lanes
for entries.
\"""
when = "Each lane is 0-d."
workaround = "Skip the call."
repro = '''
assert False
'''
[[roll-zero-dim.matches]]
ops = "roll fft.*"
checks = "vmap vmap_j*"
statuses = "wrong"
reasons = "values"
"""
WRONG, PASS = Verdict(Status.WRONG, "shape values"), Verdict(Status.PASS)


@pytest.fixture(scope="module")
def grids():
    store = Store(SHIPPED)
    return store.grids(store.targets())


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "findings.toml").write_bytes(text.encode(encoding))
        return KnownIssues(*read_findings(tmp_path / "findings.toml"))

    return read


def test_every_silent_fault_and_every_fault_of_float64_has_a_finding(grids):
    unexplained = [
        f"{target}: {op} {check}: {verdict}"
        for target, grid in grids.items()
        for op, row in grid.items()
        for check, verdict in row.items()
        if verdict.status.is_fault
        and (target.dtype == "float64" or verdict.status is not Status.ERROR)
        and not known_issues().behind(op, check, verdict, target.dtype)
    ]
    assert unexplained == [], "find the cause with `explain`, and add it to findings.toml"


def test_every_finding_has_a_fault_on_record(grids):
    assert known_issues().findings.keys() - affected_targets(known_issues(), grids).keys() == set()


def test_findings_name_only_overloads_that_exist():
    named = {name for finding in known_issues().findings.values() for name in finding.overloads}
    assert named - set(shipped_index().support) == set()


def test_findings_name_only_ops_that_exist(grids):
    ops = set().union(*grids.values())
    unknown = [
        (finding.id, name)
        for finding in known_issues().findings.values()
        for match in finding.matches
        for name in match.ops
        if not any(map(Match(Words([name]), match.checks).has_op, ops))
    ]
    assert unknown == []


def test_each_repro_fails_on_this_release_just_if_the_record_has_its_finding(grids):
    def shows(finding, ending):
        if ending["signal"]:
            return ending["signal"] == signal.SIGSEGV and finding.kind == "memory"
        is_a_slip = ending["error"] in ("NameError", "TypeError", "AttributeError")
        is_a_slip |= ending["error"] == "NotImplementedError" and finding.kind != "error"
        if finding.kind == "accepts":  # once it is mended, the call itself raises
            is_a_slip = ending["error"] != "AssertionError"
        if finding.kind == "error" and finding.errors:
            is_a_slip = not any(part in ending.get("message", "") for part in finding.errors)
        return ending["line"] == finding.repro.splitlines()[-1] and not is_a_slip

    def is_on_record(where):
        """None if the finding's dtypes are not recorded for this release."""
        if any(faults for t, faults in where.results.items() if t.torch == here and not t.rules):
            return True
        presence = where.presence.get(replace(where.setting, torch=here))
        return False if presence is Presence.ABSENT else None

    known, here = known_issues(), minor_version(installed_torch())
    claims = {id_: is_on_record(where) for id_, where in affected_targets(known, grids).items()}
    claims = {known.findings[id_]: claim for id_, claim in claims.items() if claim is not None}
    claims = {finding: claim for finding, claim in claims.items() if not finding.hardware}
    if not claims:
        pytest.skip("this release is not recorded")
    with clean_processes() as run:
        endings = {finding: run(known.script(finding)) for finding in claims}
    assert [(f.id, end) for f, end in endings.items() if shows(f, end) != claims[f]] == []


def test_the_committed_page_is_current(cli):
    page = cli("findings", "--expected", ROOT / "expected")[1]
    is_current = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8") == page
    assert is_current, "run `tox -e docs`"


def test_a_match_needs_its_op_check_status_and_reason(read):
    known = read(ENTRY)
    assert known.behind("fft.fft", "vmap_jvp", WRONG) == tuple(known.findings.values())
    assert known.behind("rolls", "vmap", WRONG) == ()
    assert known.behind("roll", "grad", WRONG) == ()
    assert known.behind("roll", "vmap", Verdict(Status.ERROR, "values")) == ()
    assert known.behind("roll", "vmap", Verdict(Status.WRONG, "shape")) == ()
    assert read(ENTRY + 'dtypes = "int64"').behind("roll", "vmap", WRONG) == ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(read, encoding):
    known = read(ENTRY.replace("\n", "  \r\n").replace('"corner"', '"Corner"'), encoding)
    (finding,) = known.findings.values()
    assert (finding.what, finding.repro) == ("It takes the lanes for entries.", "assert False\n")
    assert not finding.ordinary


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("when =", "wehn =", "[roll-zero-dim]: unknown field 'wehn'; did you mean when"),
        ('when = "Each lane is 0-d."', "", "[roll-zero-dim]: Object missing required field `when`"),
        ('"corner"', "true", "Expected `str`, got `bool` - at `calls`"),
        ('"corner"', '"rare"', "unknown kind of calls 'rare'; choose from corner, ordinary"),
        ('"vmap vmap_j*"', '"vamp"', "[roll-zero-dim]: unknown check 'vamp'"),
        ('"wrong"', '"pass"', "unknown fault 'pass'"),
        ("[[roll-zero-dim.matches]]", "[roll-zero-dim.matches]", "got `object` - at `matches`"),
        ('"roll fft.*"', '" , "', "expected words in quotes, not ' , ' - at `matches[0].ops`"),
        ("statuses =", "status =", "unknown field 'status'; did you mean statuses"),
        ('"Skip the call."', '" "', "at `workaround`"),
        (ENTRY, "roll = 1", "[roll]: Expected `object`, got `int`"),
        ("roll-zero-dim", "Roll_it", "[Roll_it]: an id is made of"),
        ('kind = "values"', 'kind = "values"\nupstream = "#123"', "takes https:// addresses"),
        ('kind = "values"', 'kind = "values"\nrepro_op = "sin"', "which no match names"),
        ('kind = "values"', "kind = values", "not valid TOML: Invalid value (at line 4"),
        (ENTRY, ENTRY * 2, "not valid TOML"),
        (ENTRY, "", "it holds no finding"),
    ],
)
def test_a_mistake_is_named(read, old, new, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(ENTRY.replace(old, new))


def test_releases_and_repairs_come_from_the_results(read):
    def where(with_rules):
        whole = dict.fromkeys(DEFAULT_CHECKS, PASS)
        rows = {
            Target("2.13"): whole | {"vmap": WRONG, "vmap_jvp": WRONG},
            Target("2.13", rules=True): whole | dict.fromkeys(with_rules, WRONG),
            Target("2.14"): whole,
            Target("2.15"): {"vmap": PASS},
            Target("2.16"): {"grad": PASS},
        }
        return affected_targets(read(ENTRY), {t: {"roll": row} for t, row in rows.items()})[
            "roll-zero-dim"
        ]

    assert where([]).releases == ("in 2.13; not in 2.14 and 2.15; not checked in 2.16")
    assert where([]).with_rules is Presence.ABSENT
    assert where(["vmap"]).with_rules is Presence.PARTLY
    assert where(["vmap", "vmap_jvp"]).with_rules is Presence.PRESENT


def test_a_finding_is_described_for_the_readers_dtype(read):
    rows = {
        Target("2.13"): WRONG,
        Target("2.13", rules=True): PASS,
        Target("2.13", dtype="float16"): PASS,
        Target("2.16", dtype="float16"): WRONG,
    }
    grids = {target: {"roll": {"vmap": verdict}} for target, verdict in rows.items()}
    (where,) = affected_targets(read(ENTRY), grids).values()
    assert (where.releases, where.with_rules) == ("in 2.13", Presence.ABSENT)
    half = where.on(Target("2.16", dtype="float16"))
    assert half.releases == "in 2.16; not in 2.13, for float16"
    assert half.with_rules is Presence.NOT_RECORDED
