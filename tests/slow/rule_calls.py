"""Imported, it notes each rule that is called in the file $RULE_CALLS. Run, it lists the others."""

import os
import sys
from pathlib import Path

from batch_rules.rules import RULES

CALLS = Path(os.environ["RULE_CALLS"])


def note_first_call(rule):
    function = rule.function

    def noting(*args):
        object.__setattr__(rule, "function", function)
        with CALLS.open("a") as file:
            print(rule.name, file=file)
        return function(*args)

    object.__setattr__(rule, "function", noting)


if __name__ == "__main__":
    idle = {rule.name for rule in RULES if rule.is_needed()} - set(CALLS.read_text().split())
    sys.exit(f"never called: {' '.join(sorted(idle))}" if idle else 0)
for each in RULES:
    note_first_call(each)
