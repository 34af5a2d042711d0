"""Holds `batch_rules.vmap` to the sweep.

Imported into a sweep, this puts it in the place of `torch.func.vmap`. Run with that sweep's log, it
fails on any fault that the rules alone do not have.
"""

import sys
from pathlib import Path

import torch

import batch_rules
from vmap_conformance.records import run_log
from vmap_conformance.records.changes import Kind, changes_between
from vmap_conformance.records.options import Options
from vmap_conformance.records.store import Store


def new_faults(log):
    recorded = Store.for_reports(None).read(Options(rules=True).target())
    verdicts = run_log.merge([log]).verdicts
    assert verdicts, f"{log} holds no result"
    return [
        f"{change.key.op} {change.key.check}: {change.before} -> {change.after}"
        for change in changes_between(recorded, verdicts)
        if change.kind is Kind.REGRESSION and change.after.status.is_fault
    ]


if __name__ == "__main__":
    sys.exit("\n".join(new_faults(Path(sys.argv[1]))) or None)
else:
    torch.func.vmap = batch_rules.vmap
