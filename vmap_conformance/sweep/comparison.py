"""Collects the results of one suite, and compares them with its expect file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vmap_conformance.knowledge.known_issues import known_issues_of
from vmap_conformance.results.changes import Change, in_report_order
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Key, Result, Status, Verdict
from vmap_conformance.results.run_log import Run
from vmap_conformance.results.store import Store
from vmap_conformance.sweep.log_writer import LogWriter


class Comparison:
    """Nothing is written before `begin`, so bad input leaves every file as it was."""

    def __init__(self, options: Options, store: Store, accept: bool, log: LogWriter | None) -> None:
        self.store = store
        self.target = options.target()
        self.header = replace(options.header(), own_ops=bool(store.own_ops))
        if accept:
            store.require_updatable(self.target)
        self.compared_with = self.target if accept else store.nearest(self.target) or self.target
        self._expected = store.read(self.compared_with)
        if self.compared_with.rules and store.is_partial(self.compared_with):
            self._expected = store.read(self.compared_with.stock) | self._expected
        self._spellings = {key.op.lower(): key.op for key in self._expected}
        self.known = known_issues_of(store)
        self.results: dict[Key, Result] = {}
        self._log = log

    def begin(self, ops: Sequence[str], results: int, total_ops: int) -> None:
        """Starts the run log. Every worker sends the same plan, and only the first is used."""
        if self.header.planned is None:
            header = self.header.planning(ops, results, total_ops)
            if self._log:
                self._log.start(header)
                self.results = self._log.kept
            self.header = header

    def record(self, result: Result) -> None:
        self.results[result.key] = result
        if self._log:
            self._log.append(result)

    def expected(self, key: Key) -> Verdict | None:
        """Another letter case is forgiven, unless it tells two ops apart, as `t` and `T`."""
        if key in self._expected or len(key.op) == 1:
            return self._expected.get(key)
        return self._expected.get(Key(self._spellings.get(key.op.lower(), key.op), key.check))

    def remark(self, result: Result) -> str:
        """The findings behind a result, and the note on it."""
        causes = self.known.behind(*result.key, result.verdict, self.target.dtype)
        note = self.known.notes.about(result.key)
        return " ".join([*(f"[{cause.id}]" for cause in causes), note])

    @property
    def run(self) -> Run:
        return Run(self.header, self.results)

    def differences(self) -> list[Change]:
        changes = [
            Change(key, self.expected(key), result.verdict)
            for key, result in self.results.items()
            if not result.verdict.same_as(self.expected(key))
        ]
        existing = {key.op.lower() for key in self.results} if self.run.is_full_sweep else set()
        gone = [key for key in self._expected if existing and key.op.lower() not in existing]
        return in_report_order(changes + [Change(key, self._expected[key], None) for key in gone])

    def counts(self) -> Counter[Status]:
        return Counter(result.status for result in self.results.values())
