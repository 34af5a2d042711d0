"""Holds `batch_rules.vmap` to the sweep.

Imported into a sweep, this puts it in the place of `torch.func.vmap`. Run with that sweep's log, it
fails on any fault that the rules alone do not have, but for those listed here.
"""

import sys
from pathlib import Path

import torch

import batch_rules
from vmap_conformance.results import run_log
from vmap_conformance.results.changes import Kind, changes_between
from vmap_conformance.results.options import Options
from vmap_conformance.results.store import Store

# Torch refuses these calls. batch_rules.vmap runs a loop, and the sweep objects to the loop.
AS_IN_A_LOOP = {
    "NumpyCubeNotComposableAutogradFunction backward_vmap_grad": "plain autograd is wrong too",
    "clamp vmap_inplace": "a bound is read as a number, so the lanes write one after another",
    "randint.out vmap_random": "torch does not count this overload as random",
    "torch._scaled_mm_v2 vmap": "the eager op refuses a lane with these strides",
    "torch._scaled_mm_v2 vmap_nested": "the eager op refuses a lane with these strides",
}


def new_faults(log):
    recorded = Store.for_reports(None).read(Options(rules=True).target())
    verdicts = run_log.merge([log]).verdicts
    assert verdicts, f"{log} holds no result"
    return [
        f"{change.key.op} {change.key.check}: {change.before} -> {change.after}"
        for change in changes_between(recorded, verdicts)
        if change.kind is Kind.REGRESSION and change.after.status.is_fault
        if f"{change.key.op} {change.key.check}" not in AS_IN_A_LOOP
    ]


if __name__ == "__main__":
    sys.exit("\n".join(new_faults(Path(sys.argv[1]))) or None)
else:
    torch.func.vmap = batch_rules.vmap
