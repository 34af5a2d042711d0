"""Converts between the dispatcher's way of passing arguments and a rule's."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Number
from typing import Any

import torch

from batch_rules import internals
from batch_rules.internals import OpOverload


class Convention:
    """The dispatcher omits defaults and names keyword-only arguments. Rules get a plain list."""

    def __init__(self, op: OpOverload) -> None:
        arguments = internals.arguments_of(op)
        self._defaults = [argument.default_value for argument in arguments]
        self._keywords = {a.name: index for index, a in enumerate(arguments) if a.kwarg_only}
        self._positional = len(arguments) - len(self._keywords)
        self._takes_a_tensor = [isinstance(a.type, torch.TensorType) for a in arguments]
        self._writes = any(a.alias_info and a.alias_info.is_write for a in arguments)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        values = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            values[self._keywords[name]] = value
        return values

    def with_tensors_restored(self, args: Sequence[Any]) -> list[Any] | None:
        """None unless a number stands for a tensor.

        Where torch's own rule wraps a number in a tensor, Python gets the bare number, which only a
        few ops take back.
        """
        is_bare = [takes and isinstance(x, Number) for x, takes in zip(args, self._takes_a_tensor)]
        like = next((x for x in args if isinstance(x, torch.Tensor)), None)
        if like is None or not any(is_bare):
            return None

        def as_tensor(number: Any) -> torch.Tensor:
            widest: Any = type(number)  # torch takes `float` for float64, and so on
            wide = torch.as_tensor(number, dtype=widest, device="cpu")
            dtype = torch.result_type(like, number)
            if like.is_cpu and torch.result_type(like, wide) is dtype:
                return wide
            if self._writes and dtype.is_floating_point:  # there it cannot promote the result
                dtype = torch.promote_types(dtype, torch.float32)
            return wide.to(like.device, dtype)

        return [as_tensor(x) if bare else x for x, bare in zip(args, is_bare)]

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, taking all arguments by position."""
        return partial(self.call, function) if self._keywords else function

    def call(self, function: Callable[..., Any], *values: Any) -> Any:
        if not self._keywords:
            return function(*values)
        kwargs = {name: values[index] for name, index in self._keywords.items()}
        return function(*values[: self._positional], **kwargs)
