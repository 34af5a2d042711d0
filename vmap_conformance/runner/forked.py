"""Runs a computation in a forked child, so that it can neither change nor kill its caller."""

import faulthandler
import gc
import os
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

import torch

from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.runner.lifetime import cause_of_death, die_with_parent

T = TypeVar("T")

_PATIENCE = 600  # seconds for each answer; a child hangs if another thread held a lock at the fork


class ChildDied(Exception):
    """It raised, crashed or hung before its last answer. The message says how it ended."""


def can_fork() -> bool:
    return sys.platform == "linux" and not torch.accelerator.is_available()


def last_answer(answers: Callable[[], Iterable[T]], default: T) -> T:
    """The last of ever better answers that came before the computation ended, raised or crashed.

    It prints nothing. Where there can be no child, it runs here with the RNG restored.
    """
    last = default
    with suppress(Exception), preserved_rng():
        for answer in in_a_child(answers, _PATIENCE, quiet=True) if can_fork() else answers():
            last = answer
    return last


def in_a_child(
    answers: Callable[[], Iterable[T]], patience: float | None = None, quiet: bool = False
) -> Iterator[T]:
    """Yields what `answers` yields there. Raises ChildDied if that does not come to its end."""
    reader, writer = Pipe(duplex=False)
    python_state, parent = random.getstate(), os.getpid()
    _flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside other threads
        child = os.fork()
    if child == 0:
        random.setstate(python_state)  # fork reseeds it
        _serve(answers, writer, parent, quiet)
    writer.close()
    exit_code = None
    try:
        with reader, suppress(EOFError):
            while reader.poll(patience):
                if not (message := reader.recv_bytes()):
                    return
                yield pickle.loads(message)
    finally:
        with suppress(ChildProcessError, ProcessLookupError):  # the program may reap children
            os.kill(child, signal.SIGKILL)
            exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    raise ChildDied(f"the process died with {cause_of_death(exit_code)}")


def _serve(
    answers: Callable[[], Iterable[object]], writer: Connection, parent: int, quiet: bool
) -> NoReturn:
    try:
        die_with_parent(parent)
        torch.set_num_threads(1)  # the parent's threads do not exist here
        faulthandler.disable()
        gc.freeze()  # a collection would touch, and so copy, every page of the parent
        if quiet:
            silence = os.open(os.devnull, os.O_WRONLY)
            for descriptor in (1, 2):
                os.dup2(silence, descriptor)
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        for answer in answers():
            writer.send_bytes(pickle.dumps(answer))
        _flush()
        writer.send_bytes(b"")
    finally:
        os._exit(1)


def _flush() -> None:
    """Else what is buffered would be printed by both processes, or by neither."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):  # a closed stream
            stream.flush()
