"""How often a sweep used each excuse: `python -m benchmarks.excuses LOG`."""

import sys
from collections import Counter
from pathlib import Path

from vmap_conformance.results import run_log

if __name__ == "__main__":
    results = run_log.merge([Path(name) for name in sys.argv[1:]]).results.values()
    compared = sum(result.cases for result in results)
    counts = sum((Counter(result.excused) for result in results), Counter[str]())
    print(f"{compared:,} comparisons")
    for code, count in counts.most_common():
        print(f"{code:<24} {count:>6,} {count / compared:8.3%}")
