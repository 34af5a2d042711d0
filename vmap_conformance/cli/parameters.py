"""Parameters that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from vmap_conformance.records.options import Options
from vmap_conformance.sweep.flags import FLAGS

Command = TypeVar("Command", bound=Callable[..., Any])


def sweep_flags(*names: str) -> Callable[[Command], Command]:
    """Adds the named flags of a sweep, or all of them."""

    def decorate(command: Command) -> Command:
        for flag in reversed([flag for flag in FLAGS if flag.name in names or not names]):
            kind: dict[str, Any] = {"metavar": flag.metavar, "type": flag.type}
            kind = {**kind, "multiple": flag.repeatable} if flag.metavar else {"is_flag": True}
            command = click.option(f"--{flag.name}", flag.field, help=flag.help, **kind)(command)
        return command

    return decorate


def options_from(flags: dict[str, Any]) -> Options:
    return Options(**{field: value for field, value in flags.items() if value is not None})
