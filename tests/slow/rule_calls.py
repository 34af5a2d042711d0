"""Imported, it notes in the file $RULE_CALLS each rule that takes a call, and under which op.

Run, it lists the rules that took none. A call that a rule hands to torch is not noted.
"""

import os
import sys
from functools import wraps
from pathlib import Path

from batch_rules import kernels
from batch_rules.rules import RULES
from vmap_conformance.runner.session import Session

CALLS = Path(os.environ["RULE_CALLS"])
NO_OP = "-"  # outside a sweep


def note_calls():
    noted, op = set(), NO_OP
    run, result = kernels.Runner.run, Session.result

    @wraps(result)
    def naming_the_op(session, name, *args, **kwargs):
        nonlocal op
        op = name
        return result(session, name, *args, **kwargs)

    @wraps(run)
    def noting(runner, *args):
        if (line := f"{runner.rule.name} {op}\n") not in noted:
            noted.add(line)
            with CALLS.open("a") as file:
                file.write(line)
        return run(runner, *args)

    kernels.Runner.run, Session.result = noting, naming_the_op


if __name__ == "__main__":
    idle = {rule.name for rule in RULES if rule.is_needed()} - set(CALLS.read_text().split())
    sys.exit(f"never called: {' '.join(sorted(idle))}" if idle else 0)
note_calls()
