"""Runs a computation aside from the user's program, so that it leaves no trace there."""

import faulthandler
import gc
import os
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

import torch

from vmap_conformance.ops.seeding import preserved_rng
from vmap_conformance.runner.lifetime import die_with_parent

T = TypeVar("T")

_PATIENCE = 600  # seconds for each answer; a child hangs if another thread held a lock at the fork


def can_fork() -> bool:
    return sys.platform == "linux" and not torch.accelerator.is_available()


def last_answer(answers: Callable[[], Iterable[T]], default: T) -> T:
    """The last of ever better answers that came before the computation ended, raised or crashed.

    It runs in a forked child. Where there can be none, it runs here with the RNG restored.
    """
    last = default
    if not can_fork():
        with suppress(Exception), preserved_rng():
            for answer in answers():
                last = answer
        return last
    reader, writer = Pipe(duplex=False)
    python_state, parent = random.getstate(), os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside other threads
        child = os.fork()
    if child == 0:
        random.setstate(python_state)  # fork reseeds it
        _serve(answers, writer, parent)
    writer.close()
    try:
        with reader, suppress(EOFError):
            while reader.poll(_PATIENCE):
                last = pickle.loads(reader.recv_bytes())
    finally:
        with suppress(ChildProcessError, ProcessLookupError):  # the program may reap children
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return last


def _serve(answers: Callable[[], Iterable[object]], writer: Connection, parent: int) -> NoReturn:
    try:
        die_with_parent(parent)
        torch.set_num_threads(1)  # the parent's threads do not exist here
        faulthandler.disable()
        gc.freeze()  # a collection would touch, and so copy, every page of the parent
        silence = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(silence, descriptor)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        for answer in answers():
            writer.send_bytes(pickle.dumps(answer))
    finally:
        os._exit(0)
