"""The manual's examples run, and its links resolve."""

import re
from pathlib import Path

import pytest

from vmap_conformance.knowledge.glossary import EXCUSES

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    text = page.read_text(encoding="utf-8")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")]), ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^\s)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def test_the_readmes_fault_prints_what_its_comments_show(shell):
    fault, repair = blocks(README, "python")
    assert re.findall(r"^(?:import|from) (\w+)", fault, re.MULTILINE) == ["torch"]
    shown = re.findall(r"print\(.*\)  # (.*)", fault + repair)
    right, wrong, repaired = shown
    assert wrong != right == repaired
    done = shell.python("-c", fault + repair)
    assert done.stdout.splitlines() == shown, done.stderr


def test_every_excuse_is_listed_with_its_reason():
    page = (DOCS / "verdicts.md").read_text()
    assert [code for code, why in EXCUSES.items() if f"| `{code}` | {why} |" not in page] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = [block for block in blocks(README, "sh") if "tox" in block]
    assert f"\n{command.strip()} || exit\n" in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", ["is-it-safe.md", "own-ops.md", "batch-rules.md"])
def test_how_to(shell, page):
    """That of training.md needs transformers, so tests/models follows it."""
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
