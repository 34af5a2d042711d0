"""Runs in pytest's main process: sets test outcomes and the exit status, and updates the files."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from vmap_conformance.errors import HarnessError, UsageError, from_record
from vmap_conformance.reports import terminal
from vmap_conformance.results.atomic import require_writable
from vmap_conformance.results.changes import Change
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Key, Result, Status
from vmap_conformance.results.run_header import Plan
from vmap_conformance.results.store import Store
from vmap_conformance.sweep.comparison import Comparison
from vmap_conformance.sweep.log_writer import LogWriter

_NO_TESTS = pytest.ExitCode.NO_TESTS_COLLECTED
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, _NO_TESTS)


class Controller:
    def __init__(self, options: Options, accept: bool, dry_run: bool = False) -> None:
        self.options, self.accept, self.dry_run = options, accept, dry_run
        self.failures: list[UsageError | HarnessError] = []
        self._comparisons: dict[str, Comparison] = {}
        self._changes: dict[str, list[Change]] = {}
        self.is_interrupted = False
        self._log = LogWriter(Path(options.log), options) if options.log else None
        self.done = set(self._log.kept if self._log else ())

    def comparison(self, suite: str = "", folder: str | None = None) -> Comparison:
        """For the library suite with this node id, or by default for torch's ops or `--db`."""
        if suite not in self._comparisons:
            store = Store.locate(folder or self.options.expected, bool(suite or self.options.db))
            for name, other in self._comparisons.items():
                if self.options.log or other.store.folder.resolve() == store.folder.resolve():
                    raise UsageError(
                        f"{suite or 'torch'} and {name or 'torch'} are two suites; each needs its "
                        "own folder of expect files and its own run log"
                    )
            if self.accept and not self.dry_run:
                require_writable(store.folder / self.options.target().path)
            self._comparisons[suite] = Comparison(self.options, store, self.accept, self._log)
        return self._comparisons[suite]

    def add_failure(self, record: dict[str, Any]) -> None:
        error = from_record(record)
        if all(str(error) != str(known) for known in self.failures):
            self.failures.append(error)

    def set_outcome(self, report: pytest.TestReport) -> None:
        """Records a test's result and gives the report its outcome."""
        message: dict[str, Any] = report.vmap_conformance
        comparison = self.comparison(message["suite"], message["expected"])
        if "plan" in message:
            comparison.begin(Plan(**message["plan"]))
        if "failure" in message:
            self.add_failure(message["failure"])
            report.outcome, report.longrepr = "failed", message["failure"]["cause"]
            return
        if "done" in message:
            result = comparison.results[Key(*message["done"])]
        else:
            result = msgspec.convert(message["result"], Result)
            comparison.record(result)
        expected = comparison.expected.get(result.key)
        if not (self.accept or result.verdict.same_as(expected)):
            command = self._accept_command(result.key, message["suite"] and report.nodeid)
            report.outcome = "failed"
            report.longrepr = terminal.mismatch(result, expected, command)
        elif result.status.is_fault or result.status is Status.UNTESTED:
            reason = f"{result.verdict} {comparison.remark(result)}".strip()
            report.outcome, report.longrepr = "skipped", (report.location[0], 1, reason)
            if result.status.is_fault:
                report.wasxfail = reason

    def _accept_command(self, key: Key | None = None, test: str = "") -> str:
        if test:
            return f"EXPECTTEST_ACCEPT=1 pytest {shlex.quote(test)}{self.options.flags('--vmap-')}"
        ops, checks = key or (self.options.ops, self.options.checks)
        # One op says more than the overload that it reaches.
        reaching = None if key and key.op != (self.options.ops or "") else self.options.reaching
        selection = {"--ops": ops, "--reaching": reaching, "--checks": checks}
        words = "".join(
            f" {flag} {shlex.quote(value)}" for flag, value in selection.items() if value
        )
        return f"vmap-conformance update{words}{self.options.flags()}"

    def finish(self, pytest_status: int) -> int:
        """Writes the expect files if asked to and if all went well. Returns the exit status."""
        self.is_interrupted = pytest_status not in _FINISHED
        is_sound = not (self.failures or self.is_interrupted)
        try:
            if is_sound and self.options.shard and pytest_status == _NO_TESTS:
                self.comparison().begin(Plan([], [], 0, {}))
            for suite, comparison in self._comparisons.items():
                if not self.accept:
                    self._changes[suite] = comparison.differences()
                elif is_sound and comparison.results and not comparison.run.is_cut_short:
                    self._changes[suite] = comparison.store.update(comparison.run, self.dry_run)
        except UsageError as error:
            self.failures.append(error)
        if self.failures:
            return max(failure.exit_status for failure in self.failures)
        if self.is_interrupted or pytest_status == pytest.ExitCode.TESTS_FAILED:
            return pytest_status
        if not self.accept and any(self._changes.values()):
            return 1
        return 0 if self.options.shard else pytest_status  # a shard may be empty

    def summary(self) -> Iterator[str]:
        for suite, comparison in self._comparisons.items():
            if comparison.results:
                yield from self._summary_of(suite, comparison)

    def _summary_of(self, suite: str, comparison: Comparison) -> Iterator[str]:
        run, target, changes = comparison.run, comparison.target, self._changes.get(suite)
        yield from terminal.changes(changes or [], run.results)
        yield terminal.counts(run.results.values())
        if comparison.compared_with != target:
            yield f"No expect file for {target}: compared with {comparison.compared_with}."
        if run.is_cut_short:
            yield f"Cut short after {len(run.results)} of {run.header.planned} results."
        if self.accept:
            path = comparison.store.folder / target.path
            yield terminal.update_ending(path, changes, self.dry_run)
        elif changes:
            accept = "EXPECTTEST_ACCEPT=1 pytest ..." if suite else self._accept_command()
            yield f"{len(changes)} not as expected. To accept: {accept}"
        elif not (self.failures or self.is_interrupted or run.is_cut_short):
            yield f"All as expected for {comparison.compared_with}."
