"""The manual's examples run."""

import re
from pathlib import Path

import pytest

from vmap_conformance.judge.excuses import REASONS

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_every_excuse_is_listed_with_its_reason():
    page = (DOCS / "judging.md").read_text()
    assert [code for code, why in REASONS.items() if f"| `{code}` | {why} |" not in page] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [block for block in blocks(DOCS.parent / "README.md", "sh") if "tox" in block]
    assert f"\n{command.strip()} || exit\n" in (DOCS.parent / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", ["own-ops.md", "batch-rules.md"])
def test_how_to(shell, page):
    """That of models.md needs transformers, so tests/models follows it."""
    follow_how_to(shell, page)


def follow_how_to(shell, page):
    """A block that starts by naming its file is saved there. Then the commands run, in order."""
    for code in blocks(DOCS / page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (shell.folder / named[1]).write_text(code)
    commands = "".join(blocks(DOCS / page, "sh"))
    assert commands
    done = shell.run(["bash", "-ec", commands])
    assert done.returncode == 0, done.stdout + done.stderr
