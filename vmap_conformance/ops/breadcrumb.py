"""What this process is about to run, kept where its parent can read it after a crash."""

from collections.abc import Collection
from typing import Any

SIZE = 2048
_PROBE = "trying out "

_buffer: Any = None
_avoided: Collection[str] = ()


def keep_in(buffer: Any, avoided: Collection[str]) -> None:
    """Uses `buffer`, a shared array of chars. `avoided` are probes that have crashed before."""
    global _buffer, _avoided
    _buffer, _avoided = buffer, avoided


def leave(text: str) -> None:
    if _buffer is not None:
        _buffer.value = text.encode()[: SIZE - 1]


def probe(label: str) -> None:
    """Announces an eager call on a made-up input. If that crashes, no transform is to blame."""
    if _PROBE + label in _avoided:
        raise RuntimeError("the eager op crashed on this input")
    leave(_PROBE + label)


def is_probe(text: str) -> bool:
    return text.startswith(_PROBE)
