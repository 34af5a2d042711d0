"""The manual's examples run."""

import re
import signal
from pathlib import Path

import pytest
import torch

from tests.slow.clean_process import clean_processes
from vmap_conformance.judge.excuses import REASONS

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


PREAMBLE, *FINDINGS = blocks(DOCS / "findings.md", "python")


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="faults of 2.13")
def test_each_finding_fails_on_its_last_line():
    with clean_processes() as run:
        endings = {snippet: run(PREAMBLE + snippet) for snippet in FINDINGS}
    assert [
        (snippet, ending)
        for snippet, ending in endings.items()
        if (ending["line"] != snippet.splitlines()[-1] and ending["signal"] != signal.SIGSEGV)
        or ending["error"] in ("NameError", "TypeError")
    ] == []


def test_every_excuse_is_listed_with_its_reason():
    page = (DOCS / "judging.md").read_text()
    assert [code for code, why in REASONS.items() if f"| `{code}` | {why} |" not in page] == []


@pytest.mark.parametrize("page", ["own-ops.md", "batch-rules.md"])
def test_how_to(shell, page):
    """A block that starts by naming its file is saved there. Then the commands run, in order."""
    for code in blocks(DOCS / page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (shell.folder / named[1]).write_text(code)
    commands = "".join(blocks(DOCS / page, "sh"))
    assert commands
    done = shell.run(["bash", "-ec", commands])
    assert done.returncode == 0, done.stdout + done.stderr
