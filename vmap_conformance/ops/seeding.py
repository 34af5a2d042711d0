"""Seeds that depend on what is being drawn, never on what ran before."""

import random
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy
import torch


def seed_from(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def generator_from(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_from(*parts))


def seed_globally(device: str, *parts: object) -> None:
    seed = seed_from(*parts)
    random.seed(seed)
    numpy.random.seed(seed)
    if device == "cpu":
        # torch.manual_seed formats a stack trace on every call.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def rng_state(device: str, generators: Iterable[torch.Generator] = ()) -> list[torch.Tensor]:
    states = [torch.get_rng_state(), *(generator.get_state() for generator in generators)]
    if device != "cpu":
        module = getattr(torch, torch.device(device).type, None)
        if module is not None and hasattr(module, "get_rng_state"):
            states.append(module.get_rng_state(device))
    return states


def preserved_torch_rng() -> AbstractContextManager[None]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not hasattr(torch.get_device_module(accelerator), "get_rng_state"):
        return torch.random.fork_rng([], device_type="cpu")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


@contextmanager
def preserved_rng() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with preserved_torch_rng():
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
