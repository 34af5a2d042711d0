"""The results of one suite, held against its expect file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vmap_conformance.errors import UsageError
from vmap_conformance.records import run_log
from vmap_conformance.records.changes import Change, in_report_order
from vmap_conformance.records.check_names import LATER_CHECKS
from vmap_conformance.records.findings import Finding
from vmap_conformance.records.findings_file import shipped_findings
from vmap_conformance.records.notes import read_notes
from vmap_conformance.records.options import Options
from vmap_conformance.records.result import Key, Result, Status, Verdict
from vmap_conformance.records.run_log import Header, Run
from vmap_conformance.records.store import Store


class Ledger:
    """Making one reads its files and writes none, so that bad input leaves them untouched."""

    def __init__(self, options: Options, store: Store, accept: bool) -> None:
        self.store = store
        self.target = options.target()
        self.header = Header(
            self.target,
            options.seed,
            options.api,
            options.thorough,
            bool(store.own_ops),
            0,
            options.shard,
            options.compile_backend,
        )
        if accept:
            store.require_updatable(self.target)
        self.compared_with = self.target if accept else store.nearest(self.target) or self.target
        self._expected = store.read(self.compared_with)
        self._spellings = {key.op.lower(): key.op for key in self._expected}
        self.notes = read_notes(store.shown_folder)
        self.results: dict[Key, Result] = {}
        self._log = Path(options.log) if options.log else None
        self._is_log_started = False
        if self._log and (self._log.is_dir() or not self._log.parent.is_dir()):
            raise UsageError(f"cannot write {self._log}: not a file in an existing folder")
        if self._log and options.resume:
            self._resume(self._log)

    def _resume(self, log: Path) -> None:
        run = run_log.reopen(log)
        if run is None:
            return
        if replace(run.header, total_ops=0) != self.header:
            raise UsageError(f"cannot resume {log}: it has another target, seed, shard or mode")
        self.header, self.results, self._is_log_started = run.header, run.results, True

    def record(self, result: Result, total_ops: int) -> None:
        self.results[result.key] = result
        if self.header.total_ops != total_ops:
            self.header = replace(self.header, total_ops=total_ops)
        if self._log:
            if not self._is_log_started:
                run_log.start(self._log, self.header)
                self._is_log_started = True
            run_log.append(self._log, result)

    def expected(self, key: Key) -> Verdict | None:
        """Another letter case is forgiven, unless it tells two ops apart, as `t` and `T`."""
        if key in self._expected or len(key.op) == 1:
            return self._expected.get(key)
        return self._expected.get(Key(self._spellings.get(key.op.lower(), key.op), key.check))

    def remark(self, result: Result) -> str:
        """The findings behind a result, and the note on it."""
        causes: Sequence[Finding] = ()
        if result.status.is_fault and not self.store.own_ops:
            causes = shipped_findings().behind(*result.key, result.verdict, self.target.dtype)
        return " ".join([*(f"[{cause.id}]" for cause in causes), self.notes.about(result.key)])

    def is_not_yet_recorded(self, key: Key) -> bool:
        """Whether the expect file knows the op, but from before the check existed."""
        is_later = key.check in LATER_CHECKS
        return is_later and self.expected(key) is None and key.op.lower() in self._spellings

    @property
    def run(self) -> Run:
        return Run(self.header, self.results)

    def differences(self) -> list[Change]:
        changes = [
            Change(key, self.expected(key), result.verdict)
            for key, result in self.results.items()
            if not result.verdict.same_as(self.expected(key)) and not self.is_not_yet_recorded(key)
        ]
        existing = {op.lower() for op in self.run.existing_ops or ()}
        gone = [key for key in self._expected if existing and key.op.lower() not in existing]
        return in_report_order(changes + [Change(key, self._expected[key], None) for key in gone])

    def counts(self) -> Counter[Status]:
        return Counter(result.status for result in self.results.values())
