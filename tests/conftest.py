import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

ROOT = Path(__file__).parents[1]


class Shell:
    """Runs the installed commands in an empty folder, as a user would."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPATH": str(ROOT)}
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), self.env["PATH"]])
        for name in ("EXPECTTEST_ACCEPT", "PYTEST_XDIST_WORKER", "PYTEST_CURRENT_TEST"):
            self.env.pop(name, None)

    def command(self, *args):
        return [sys.executable, "-m", "vmap_conformance", *map(str, args)]

    def run(self, command, **env):
        options = {"cwd": self.folder, "env": self.env | env, "timeout": 900}
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def cli(self, *args, **env):
        return self.run(self.command(*args), **env)

    def python(self, *args, **env):
        return self.run([sys.executable, *map(str, args)], **env)

    def results(self, *args, **env):
        """Runs a sweep, and returns its log's results by op and check."""
        done = self.cli("run", "--log", "run.jsonl", *args, **env)
        assert done.returncode in (0, 1), done.stderr
        lines = (self.folder / "run.jsonl").read_text().splitlines()[1:]
        return {(result["op"], result["check"]): result for result in map(json.loads, lines)}


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def module_shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("module"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command that needs no sweep in this process. Returns status, stdout and stderr."""
    from vmap_conformance.cli.main import main

    monkeypatch.chdir(tmp_path)
    return lambda *args: (main([*map(str, args)]), *capsys.readouterr())


@pytest.fixture(scope="session")
def evaluator_for():
    from vmap_conformance.ops.catalog import torch_catalog
    from vmap_conformance.runner.evaluator import Evaluator

    catalog = torch_catalog()
    return lambda name, dtype="float64", **more: Evaluator(catalog[name]("cpu", dtype), **more)


@pytest.fixture(autouse=True)
def same_examples_in_every_run(monkeypatch):
    """Hypothesis also draws the constants of whichever modules earlier tests have imported."""
    monkeypatch.setattr(providers, "_get_local_constants", lambda: providers._local_constants)
