"""The sweep's cost: `python -m benchmarks.sweep [cold|ops|share|workers|whole|reports]`."""

import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.yardstick import yardstick

OPS = Path(__file__).with_name("ops.txt").read_text().split()
CHECKS = "vmap,vmap_inplace,vmap_errors,grad,jvp,vmap_grad,vmap_jvp,grad_vmap"
PROGRAM = ("-m", "vmap_conformance")
RUN = (*PROGRAM, "run")


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float  # of the largest process so far
    unit: float  # the yardstick, taken before and after, since a shared machine's speed drifts

    def __str__(self) -> str:
        return f"{self.cpu / self.unit:.1f} yardsticks ({self.cpu:.1f} s over {self.unit:.2f} s)"


def cost(*python_args: str) -> Cost:
    unit = yardstick()
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *python_args], check=True, stdout=subprocess.DEVNULL)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - began
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(cpu, wall, after.ru_maxrss / 1024, (unit + yardstick()) / 2)


def cold() -> str:
    modules = "torch.testing._internal.common_methods_invocations"
    imports = min(cost("-c", f"import {modules}") for _ in range(3))
    run = min(cost(*RUN, "--ops", "add", "--checks", "vmap") for _ in range(3))
    return f"one op under vmap: {run}; torch's imports alone: {imports._replace(unit=run.unit)}"


def ops() -> str:
    run = cost(*RUN, "--ops", ",".join(OPS), "--checks", CHECKS, "-n", "0")
    return f"{len(OPS)} ops under eight checks, -n 0: {run}"


def workers() -> str:
    one, two = (cost(*RUN, "--shard", "1/4", "-n", count).wall for count in "12")
    return f"a quarter of the sweep: two workers finish {one / two:.2f} times as soon as one"


def whole() -> str:
    run = cost(*RUN, "-n", "2")
    extras = f"{run.wall / 60:.1f} minutes; largest process {run.megabytes:.0f} MB"
    return f"the whole sweep, -n 2: {run}; {extras}"


def reports() -> str:
    """The commands that import no torch, over every recorded target."""
    tables = [f"table --format {form}" for form in ("markdown", "csv", "json", "html")]
    return "\n".join(
        f"{command}: {min(cost(*PROGRAM, *command.split()) for _ in range(2))}"
        for command in ["--help", "diff torch-2.15 torch-2.15", *tables]
    )


def share() -> str:
    """The rest goes to drawing samples, building batches and comparing."""
    from vmap_conformance.checks.case import Trial
    from vmap_conformance.evaluation.session import Session
    from vmap_conformance.records.options import Options
    from vmap_conformance.samples.sample import Sample

    inside, depth = 0.0, 0

    def timed(function: Any) -> Any:
        def wrapper(*args: Any) -> Any:
            nonlocal inside, depth
            began, depth = time.process_time(), depth + 1
            try:
                return function(*args)
            finally:
                depth -= 1
                inside += 0 if depth else time.process_time() - began

        return wrapper

    Trial.run, Sample.call_plainly = timed(Trial.run), timed(Sample.call_plainly)
    session = Session(Options())
    session.result("cos", "jvp")
    inside = 0.0
    total = sum(session.result(op, check).seconds for op in OPS for check in CHECKS.split(","))
    return f"share of checking spent in ops, transforms and references: {inside / total:.0%}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cold, ops, share, workers, whole, reports)}
    for name in sys.argv[1:] or parts:
        print(parts[name](), flush=True)
