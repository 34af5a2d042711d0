"""Records each op's cost from a whole sweep's log: `python -m benchmarks.op_costs run.jsonl`."""

import json
import sys
from collections import Counter
from pathlib import Path

from vmap_conformance.results import run_log
from vmap_conformance.sweep.costs import COSTS_FILE

if __name__ == "__main__":
    seconds: Counter[str] = Counter()
    for result in run_log.merge([Path(name) for name in sys.argv[1:]]).results.values():
        seconds[result.op] += result.seconds
    # In tenths of a second, and one more for starting the op's process.
    costs = {op: round(10 * seconds[op]) + 1 for op in sorted(seconds)}
    COSTS_FILE.write_text(json.dumps(costs, indent=0) + "\n")
