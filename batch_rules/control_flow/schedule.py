"""Runs a batch in as few groups as its control flow allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import vmap as torch_vmap

from batch_rules.control_flow import results
from batch_rules.control_flow.batch import Batch
from batch_rules.control_flow.budget import Budget
from batch_rules.control_flow.buffers import Kind
from batch_rules.control_flow.draws import Checkpoint, SameDraws
from batch_rules.control_flow.results import Part
from batch_rules.control_flow.run import Run
from batch_rules.control_flow.stops import (
    InOrder,
    NeedsCopies,
    NeedsLanes,
    OuterSplit,
    Refused,
    Split,
)
from batch_rules.control_flow.writes import Arguments, Copies, Originals


@dataclass(frozen=True)
class Task:
    func: Callable[..., Any]
    out_dims: Any
    randomness: str
    chunk_size: int | None
    report: Callable[[Refused], None]


def evaluate(task: Task, batch: Batch) -> Any:
    chunk_size = task.chunk_size
    same = SameDraws() if task.randomness == "same" else None
    if chunk_size is None or batch.size <= chunk_size:
        parts = _Schedule(task, batch, same).parts()
    else:
        parts = [
            part
            for start in range(0, batch.size, chunk_size)
            for chunk in [batch.view_of(start, min(chunk_size, batch.size - start))]
            for part in _Schedule(task, chunk, same, first_lane=start).parts()
        ]
    if same:
        same.move_on()
    return results.in_order(parts, task.out_dims)


class _Schedule:
    """Tries the whole batch, then the groups that it splits into, and last the lanes left over.

    Nothing is written to an argument until no run can be abandoned any more.
    """

    def __init__(
        self, task: Task, batch: Batch, same: SameDraws | None, first_lane: int = 0
    ) -> None:
        self._task, self._batch, self._same, self._first_lane = task, batch, same, first_lane
        self._arguments = Arguments(batch, task.func)
        self._budget = Budget(batch.size)
        self._start = Checkpoint() if task.randomness == "different" else same and same.start
        self._groups: list[Sequence[int]] = []
        self._apart: list[int] = []
        self._parts: list[Part] = []
        self._write_backs: list[Callable[[], None]] = []
        self._refusal: Refused | None = None
        self._buffer_kinds: frozenset[Kind] = frozenset()

    def parts(self) -> list[Part]:
        self._try(range(self._batch.size), Originals(self._arguments))
        while self._groups:
            self._place(self._groups.pop())
        for write_back in self._write_backs:
            write_back()
        if self._apart:
            self._run_apart(sorted(self._apart))
        if self._refusal:
            self._task.report(self._refusal)
        return self._parts

    def _place(self, lanes: Sequence[int]) -> None:
        if len(lanes) > 1 and self._budget.allows(len(lanes)):
            self._try(lanes, Copies(self._arguments, lanes))
        elif len(lanes) > 2 and self._budget.is_worth_measuring():
            self._groups.append(lanes[1:])
            self._try(lanes[:1], Copies(self._arguments, lanes[:1]))
        else:
            self._apart += lanes

    def _try(self, lanes: Sequence[int], writes: Originals | Copies) -> None:
        if self._same:
            self._same.rewind()
        run = Run(writes, self._task.randomness, self._buffer_kinds)
        output = run.attempt(self._task.func, self._task.out_dims)
        if self._start and run.checkpoint:
            self._start.include(run.checkpoint)
        stop = run.stop
        if isinstance(stop, Refused):
            self._refusal = self._refusal or stop
        if isinstance(stop, OuterSplit):
            run.undo()
            raise stop
        if writes.has_shared_write and lanes and (stop or run.work.reads):
            stop = InOrder()
        self._budget.charge(
            run.work, run.work_until_last_read, len(lanes), is_finished=stop is None
        )
        if stop is None:
            self._parts.append(Part(self._numbered(lanes), output))
            self._write_backs += writes.pending()
            return
        run.undo()
        if isinstance(stop, Split):
            self._groups += sorted(stop.groups(lanes), key=len)  # the largest gains most
        elif isinstance(stop, NeedsCopies):
            self._try(lanes, Copies(self._arguments, lanes))
        elif isinstance(stop, NeedsLanes):
            self._buffer_kinds |= {stop.kind}
            self._groups.append(lanes)
        elif isinstance(stop, InOrder):
            self._start_over_as_a_loop()
        else:
            self._apart += lanes

    def _start_over_as_a_loop(self) -> None:
        self._groups, self._parts, self._write_backs = [], [], []
        self._apart = list(range(self._batch.size))
        if self._start:
            self._start.restore()

    def _run_apart(self, lanes: Sequence[int]) -> None:
        before = Checkpoint() if self._task.randomness == "error" else None
        outputs = [self._run_lane(lane) for lane in lanes]
        if before and before.has_moved():
            self._raise_if_random(lanes)
        self._parts.append(results.stacked(self._numbered(lanes), outputs, self._task.out_dims))

    def _run_lane(self, lane: int) -> Any:
        if not self._same:
            return self._batch.call(self._task.func, self._batch.lane(lane))
        self._same.rewind()
        with self._same:
            return self._batch.call(self._task.func, self._batch.lane(lane))

    def _raise_if_random(self, lanes: Sequence[int]) -> None:
        """Another thread may have moved the generator, so torch is asked whether a lane draws."""

        def run(_: Tensor, lane: int) -> tuple[()]:
            self._batch.call(self._task.func, self._batch.copy_of([lane]).lane(0))
            return ()

        for lane in lanes:
            torch_vmap(run, randomness="error")(torch.zeros(1), lane=lane)

    def _numbered(self, lanes: Sequence[int]) -> Sequence[int]:
        """As the caller counts them, across chunks."""
        return [self._first_lane + lane for lane in lanes] if self._first_lane else lanes
