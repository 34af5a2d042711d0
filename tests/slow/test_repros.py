"""Every recorded fault has a script that shows it, in a process that has only imported torch."""

import signal
from functools import partial

import pytest

from tests.slow.clean_process import clean_processes
from vmap_conformance.diagnose.explanation import explain_in_sandbox
from vmap_conformance.results.options import Options
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.runner.sandbox import Sandbox
from vmap_conformance.runner.session import Session

RECORDED = Store(SHIPPED).read(Options().target())
FAULTS = [key for key, verdict in RECORDED.items() if verdict.status.is_fault]


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(Session(Options()), partial(Session, Options())) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def run_clean():
    with clean_processes() as run:
        yield run


@pytest.mark.parametrize("key", FAULTS, ids="-".join)
def test_script_shows_the_fault(sandbox, run_clean, key):
    verdict = RECORDED[key]
    found = explain_in_sandbox(sandbox, *key)
    assert found.result.verdict == verdict
    assert "vmap_conformance" not in found.script
    ending = run_clean(found.script)
    # It must fail where the fault is, not on the way there.
    if verdict.status == "crash":
        assert ending["signal"] in (signal.SIGSEGV, signal.SIGABRT), found.script
    elif verdict.status == "error":
        assert ending["line"].startswith("got = "), (ending, found.script)
        errors = verdict.reason.replace("unbatched-output", "runtimeerror")
        assert ending["error"].lower() in errors, (ending, found.script)
    else:
        assert ending["error"] == "AssertionError", (ending, found.script)
        assert ending["line"] == found.script.splitlines()[-1], (ending, found.script)
