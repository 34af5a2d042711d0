"""One pytest item per op and check. Each sends its result to the controller, on its report."""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from vmap_conformance.errors import UsageError, as_record
from vmap_conformance.knowledge.selection import select_ops
from vmap_conformance.results.options import Options, module_name
from vmap_conformance.results.result import Key, Verdicts
from vmap_conformance.results.run_header import Plan, parse_shard
from vmap_conformance.results.store import Store
from vmap_conformance.results.target import Target
from vmap_conformance.runner.gc_freeze import loading_for_good
from vmap_conformance.runner.lifetime import die_with_parent
from vmap_conformance.sweep import costs, worker_input
from vmap_conformance.sweep.stash import MESSAGE, controller_of, options_of
from vmap_conformance.sweep.suite import Suite
from vmap_conformance.sweep.user_code import code_hashes

with loading_for_good():  # these import torch
    import torch

    from vmap_conformance.runner.sandbox import Sandbox
    from vmap_conformance.runner.session import Session


class SuiteCollector(pytest.Collector):
    def __init__(self, *, suite: Suite, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suite = suite
        self.sandbox: Sandbox | None = None
        self._has_sent_plan = False

    def collect(self) -> list["ConformanceTest"]:
        try:
            return list(self._tests())
        except (Exception, SystemExit) as error:  # the controller gives it its exit status
            failure = as_record(error)
            self.stash[MESSAGE] = {"failure": failure}
            raise self.CollectError(f"vmap-conformance: {failure['cause']}") from None

    def _tests(self) -> Iterator["ConformanceTest"]:
        options, self.done = options_of(self.config), self._already_done()
        own_ops, self.targets = self.suite.ops, options.targets()
        loaded_before = set(sys.modules)
        with loading_for_good():
            session = Session(options, None if own_ops is None else lambda: own_ops)
            self._all_ops = list(session.catalog)
        self._code = self._code_hashes(options, sys.modules.keys() - loaded_before)
        self.description = self._describe(options)
        reload = None if own_ops is None else partial(_ops_in_file, self.path, self.name)
        self.sandbox = Sandbox(session, partial(Session, options, reload), self._recorded(options))
        self.config.add_cleanup(self.sandbox.close)
        is_own = own_ops is not None or bool(options.db)
        ops = select_ops(self._all_ops, options.ops, options.reaching, is_own)
        if options.shard:
            ops = costs.shard(ops, *parse_shard(options.shard))
        checks = options.selected_checks()
        self.sandbox.require_runnable(checks)
        for key in (Key(op, check) for op in costs.in_running_order(ops) for check in checks):
            yield ConformanceTest.from_parent(self, name=f"{key.op}-{key.check}", key=key)

    def _code_hashes(self, options: Options, loaded: set[str]) -> dict[str, str]:
        if not options.log:
            return {}
        named = [*options.imports, *["batch_rules"] * any(t.rules for t in self.targets)]
        if self.suite.ops is not None:
            named.append(self.getparent(pytest.Module).obj.__name__)  # type: ignore[union-attr]
        elif options.db:
            named.append(options.db.partition(":")[0])
        return code_hashes(
            [module_name(name) for name in named], loaded, torch.ops.loaded_libraries
        )

    def _recorded(self, options: Options) -> dict[Target, Verdicts]:
        """Saves rerunning known faults. A remote worker may lack the file, and is then slower."""
        with suppress(UsageError):
            own_ops = bool(self.description["suite"] or options.db)
            store = Store.locate(self.description["expected"], own_ops)
            return {t: _faults(store.read(store.baseline(t))) for t in options.targets()}
        return {}

    def _already_done(self) -> set[Key]:
        if not hasattr(self.config, "workerinput"):
            return controller_of(self.config).done
        given = self.config.workerinput["vmap_conformance"]
        if os.getppid() == given["pid"]:
            die_with_parent(given["pid"])
        return worker_input.read(given)

    def _describe(self, options: Options) -> dict[str, Any]:
        folder = self.suite.expected and str(self.config.rootpath / self.suite.expected)
        return {
            "suite": self.nodeid if self.suite.ops is not None else "",
            "expected": options.expected or folder,
        }

    def new_message(self) -> dict[str, Any]:
        """The first message also has the plan, which is final only after `-k` and the like."""
        if self._has_sent_plan:
            return dict(self.description)
        self._has_sent_plan = True
        tests = (item for item in self.session.items if isinstance(item, ConformanceTest))
        keys = {test.key for test in tests if test.parent.nodeid == self.nodeid}
        ops = list({key.op for key in keys})
        plan = Plan(self._all_ops, ops, len(keys), self._code)
        return {**self.description, "plan": asdict(plan)}

    def teardown(self) -> None:
        if self.sandbox:
            self.sandbox.close()


def _faults(verdicts: Verdicts) -> Verdicts:
    return {key: verdict for key, verdict in verdicts.items() if verdict.status.is_fault}


def _ops_in_file(path: Path, name: str) -> Suite:
    return runpy.run_path(str(path))[name]


class ConformanceTest(pytest.Item):
    parent: SuiteCollector

    def __init__(self, *, key: Key, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.key = key

    def runtest(self) -> None:
        """Always passes here: the controller holds the expect file, and sets the outcome."""
        sandbox, targets = self.parent.sandbox, self.parent.targets
        assert sandbox
        message = self.stash[MESSAGE] = {**self.parent.new_message(), "key": tuple(self.key)}
        if self.key in self.parent.done:
            return
        try:
            message["results"] = [sandbox.result(*self.key, each).to_json() for each in targets]
        except Exception as error:  # as a failed test it would read as a difference
            message["failure"] = as_record(error)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
