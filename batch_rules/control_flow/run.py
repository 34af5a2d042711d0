"""One attempt to run the function, vectorised, on a group of lanes."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NoReturn

import torch
from torch import Tensor

from batch_rules.control_flow import calls, internals
from batch_rules.control_flow.budget import Work
from batch_rules.control_flow.buffers import Buffers, Kind, kind_of
from batch_rules.control_flow.calls import Kwargs
from batch_rules.control_flow.draws import Chance, Checkpoint
from batch_rules.control_flow.following import in_progress
from batch_rules.control_flow.refusals import refusal_behind, refusal_here, unwatched_refusal
from batch_rules.control_flow.rewrites import REWRITES
from batch_rules.control_flow.stops import Apart, NeedsLanes, Stop
from batch_rules.control_flow.writes import Copies, Originals
from batch_rules.internals import current_level
from batch_rules.patches import HiddenMode

# An empty batch is run as one lane of zeros, on which a `while` may never end.
_MAX_READS_WITHOUT_LANES = 1000
_FEW_ENTRIES = 1000  # too few to be worth asking whose they are
# In a loop over views of one batch, these would reach the memory of other lanes.
_BEYOND_A_LANE = ("as_strided", "resize_", "set_")
_READ_IN_A_FUNCTION = "an autograd.Function reads a value, and is differentiated outside the vmap"


class Run(HiddenMode):
    """Watches the function's calls to torch, and stops it where its lanes must part."""

    def __init__(
        self, writes: Originals | Copies, randomness: str, buffer_kinds: frozenset[Kind]
    ) -> None:
        super().__init__()
        self.batch, self.writes, self._randomness = writes.batch, writes, randomness
        self.work, self.work_until_last_read = Work(), Work()
        self.stop: Stop | None = None
        self.checkpoint = None if randomness == "error" else Checkpoint()
        self._chance = Chance() if randomness == "different" else None
        self._level = 0
        self._buffer_kinds = buffer_kinds
        self._buffers: Buffers | None = None
        self._is_differentiated = internals.are_writes_recorded()
        self._may_read = True

    def attempt(self, func: Callable[..., Any], out_dims: Any) -> Any:
        """The result of `torch.vmap`, which means nothing if `stop` has been set."""

        def watched(*args: Any) -> Any:
            self._level = current_level()
            # An autograd.Function's own `vmap` runs below its level, which is then used again.
            outer_runs = in_progress.runs
            in_progress.runs = {n: run for n, run in outer_runs.items() if n < self._level}
            in_progress.runs[self._level] = self
            try:
                if self._buffer_kinds:
                    self._buffers = Buffers(self._buffer_kinds, self.batch.size, self._level)
                with self:
                    return func(*args, **self.batch.kwargs)
            except RuntimeError as error:
                if self.batch.size and (refusal := unwatched_refusal(error)):
                    self.abandon(refusal)
                raise
            finally:
                in_progress.runs = outer_runs

        watched.__name__ = internals.name_of(func)  # for torch's error messages
        batch = self.batch
        inputs = batch.size, batch.dims, batch.leaves, batch.structure
        try:
            return internals.flat_vmap(watched, *inputs, out_dims, self._randomness)
        except Stop:
            if self.stop is None:  # it is meant for an outer run
                self.undo()
                raise
        except Exception:
            if self.stop is None:  # or else torch or the function has made an error of the stop
                raise
        finally:
            if self.stop:  # its frames hold every tensor of the run
                self.stop.__traceback__ = self.stop.__context__ = None
        return None

    def undo(self) -> None:
        self.writes.undo()
        if self.checkpoint:
            self.checkpoint.restore()

    def abandon(self, stop: Stop) -> NoReturn:
        """The first reason stands, even if a bare `except` carries on after it."""
        self.stop = self.stop or stop
        raise stop

    def before_any_read(self) -> None:
        """Of whichever vmap's lanes: an `autograd.Function` runs them under a vmap of its own."""
        if not self._may_read and self.batch.size:
            self.abandon(refusal_here(_READ_IN_A_FUNCTION))

    def before_read(self) -> None:
        if self.stop:
            raise self.stop
        self.work.reads += 1
        self.work_until_last_read = copy(self.work)
        if not self.batch.size:
            if self.work.reads > _MAX_READS_WITHOUT_LANES:
                raise RuntimeError(
                    "vmap: an empty batch has no values to end this data-dependent loop"
                )
        elif self._chance and self._chance.affects_this_call():
            self.abandon(Apart())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        written, is_opaque = calls.written_by(func, args, kwargs), internals.is_opaque(func)
        if written or is_opaque:
            self._before_write(written, calls.operands(args, kwargs))
        if kwargs and self.checkpoint:
            self.checkpoint.note(kwargs.get("generator"))
        if self._chance:
            with internals.unobserved():
                self._chance.before_call(calls.operands(args, kwargs), kwargs)
        try:
            if is_opaque:
                result = self._call_opaque(func, args, kwargs)
            else:
                result = REWRITES.get(func, func)(*args, **kwargs)
        except Exception as error:
            if not getattr(func, "__name__", "").startswith(_BEYOND_A_LANE):
                self._after_error(error, written, args, kwargs)
            raise
        if type(result) is Tensor:
            self.work.calls += 1
            entries = result.numel()
            if entries < _FEW_ENTRIES or self._has_lanes(result):  # weights are not a lane's work
                self.work.entries += entries
            if self._buffers:
                result = self._buffers.with_lanes_if_needed(func, result)
        if self._chance:
            with internals.unobserved():
                self._chance.after_call([result, written])
        return result

    def _call_opaque(self, func: Any, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """An outer derivative runs `backward` after this vmap has returned, too late to split."""
        with internals.unobserved():
            operands = calls.operands(args, kwargs)
            is_differentiated = self._is_differentiated or any(map(internals.is_tracked, operands))
            self._may_read = not (is_differentiated and any(map(self._has_lanes, operands)))
        try:
            return func(*args, **kwargs)
        finally:
            self._may_read = True

    def _before_write(self, written: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        try:
            with internals.unobserved():
                if not written:
                    self.writes.before_opaque_call(operands)
                for target in written:
                    self.writes.before_write(target, operands)
        except Stop as stop:
            self.abandon(stop)

    def _after_error(
        self, error: Exception, written: Sequence[Tensor], args: Sequence[Any], kwargs: Kwargs
    ) -> None:
        """Only the loop can tell whether the error is due to batching, or to which lanes."""
        if self.stop:
            raise self.stop
        with internals.unobserved():
            shared = self.writes.arguments.shared
            if any(internals.memory_of(x) in shared for x in written):
                return  # the lanes would overwrite each other
            is_batched = any(map(self._has_lanes, calls.operands(args, kwargs)))
            kind = next((kind_of(x) for x in written if not self._has_lanes(x)), None)
        if is_batched and self.batch.size and (refusal := refusal_behind(error)):
            if kind is not None and kind not in self._buffer_kinds:
                self.abandon(NeedsLanes(kind))
            self.abandon(refusal)

    def _has_lanes(self, tensor: Tensor) -> bool:
        return self._level in internals.batch_levels(tensor)
