"""Sets this process up for a sweep: its ops, imports, device and `batch_rules`."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from vmap_conformance.ops import catalog
from vmap_conformance.ops.device import require_device
from vmap_conformance.ops.op import NotApplicable
from vmap_conformance.results.options import Options
from vmap_conformance.results.result import Result, Status
from vmap_conformance.runner.dry_run import require_runnable
from vmap_conformance.runner.evaluator import Evaluator
from vmap_conformance.samples.crash_reporter import CrashReporter
from vmap_conformance.samples.effort import STANDARD, THOROUGH


class Session:
    def __init__(self, options: Options, load_ops: Callable[[], Any] | None = None) -> None:
        """The ops come from `load_ops` if it is given, else from `--db`, else from torch."""
        self.options = options
        self.reporter = CrashReporter()  # a sandbox replaces it
        self._load_ops = load_ops
        self._evaluator: Evaluator | None = None
        _warm_up()
        if options.rules:
            import batch_rules

            batch_rules.install()
        for module in options.imports:
            catalog.import_users_module(module)
        require_device(options.device)

    @cached_property
    def catalog(self) -> catalog.Catalog:
        if self._load_ops:
            return catalog.own_catalog(self._load_ops())
        if self.options.db:
            return catalog.own_catalog(catalog.import_users_object(self.options.db))
        return catalog.torch_catalog()

    def evaluator(self, name: str) -> Evaluator:
        """Only the latest op's evaluator is kept, so that memory does not grow over a sweep."""
        if self._evaluator is None or self._evaluator.op.name != name:
            options, self._evaluator = self.options, None
            op = self.catalog[name](options.device, options.dtype)
            effort = THOROUGH if options.thorough else STANDARD
            self._evaluator = Evaluator(
                op, options.seed, options.api, effort, options.compile_backend, self.reporter
            )
        return self._evaluator

    def result(self, op: str, check: str, until_fault: bool = False) -> Result:
        try:
            return self.evaluator(op).result(check, until_fault)
        except NotApplicable as reason:
            return self.bare_result(op, check, Status.UNTESTED, str(reason))

    def require_runnable(self, op: str, check: str) -> None:
        """Ignores `op`, which is there because every task of a sandbox takes one."""
        require_runnable(check, self.options.api, self.options.compile_backend)

    def bare_result(self, op: str, check: str, status: Status, reason: str, **more: Any) -> Result:
        return replace(Result(op, check, self.options.dtype, status, reason), **more)


def _warm_up() -> None:
    """Runs torch's lazy set-up once, and not in every forked child.

    This must come before any rule is installed: the first vmap registers torch's decompositions,
    which would replace it.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.vmap(lambda x: x)(torch.zeros(1))
