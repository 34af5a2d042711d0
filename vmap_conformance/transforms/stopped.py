"""Makes finite differences respect a gradient that a function stops on purpose.

Repro scripts copy these definitions, as they do those of `forms`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from vmap_conformance._torch.autograd import (
    is_inside_a_transform,
    is_inside_custom_function,
    write_count,
)
from vmap_conformance._torch.pytree import tree_leaves, tree_map
from vmap_conformance.transforms.forms import Fn, replaced


def holding_constants(fn: Fn, points: dict[int, list[Any]], no_grad: bool = True) -> Fn:
    """`fn` as autograd sees it: what it detaches keeps the value that it has at the base point.

    `points` lists, for each argument that varies, its value in every lane. The nearest is the base.
    With `no_grad` false, `torch.no_grad` stops nothing, as in forward mode.
    """

    def call(args: Sequence[Any], mode: ConstantHolder) -> Any:
        xs = [
            args[i] if args[i].requires_grad else args[i].detach().requires_grad_() for i in points
        ]
        with mode:
            output = fn(*replaced(args, list(points), xs))
        output = tree_map(mode.hold, output)
        if any(map(write_count, mode.substitutes)):
            raise RuntimeError("cannot follow a write to a detached tensor")
        return output

    def run(*args: Any) -> Any:
        def nearest(i: int) -> Any:
            lanes = [x.to(args[i].dtype) for x in points[i]]
            return min(lanes, key=lambda x: (x - args[i].detach()).abs().nan_to_num(0, 0, 0).sum())

        recorder = ConstantHolder(None, no_grad)
        call(replaced(args, list(points), [*map(nearest, points)]), recorder)
        output = call(args, ConstantHolder(iter(recorder.tape), no_grad))
        return output if any(x.requires_grad for x in args) else tree_map(torch.detach, output)

    return run


class ConstantHolder(torch.overrides.TorchFunctionMode):
    """Records the values that autograd takes for constants or, given a tape, puts them back."""

    def __init__(self, playback: Any, no_grad: bool) -> None:
        super().__init__()
        self.playback, self.no_grad = playback, no_grad
        self.tape: list[Any] = []
        self.substitutes: list[Any] = []

    def at_base(self, value: Any) -> Any:
        self.tape.append(value.detach().clone())
        return self.tape[-1] if self.playback is None else next(self.playback)

    def hold(self, x: Any, is_stopped: bool = False) -> Any:
        if not (torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())):
            return x
        if x.requires_grad and not is_stopped:
            return x
        base = self.at_base(x)
        if x.layout is not torch.strided or bool(((x == base) | x.isnan()).all()):
            return x
        with torch.inference_mode(False):
            self.substitutes.append(base.clone())
        return self.substitutes[-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if is_inside_custom_function():  # its backward, not autograd, says what is constant
            return func(*args, **kwargs)
        if is_inside_a_transform():  # there a tensor does not say whether it is tracked
            if func is torch.nn.functional.embedding:
                return func(args[0], self.embedding_table(*args, **kwargs))
            output = func(*args, **kwargs)
            is_stopped = name == "detach" or (self.no_grad and not torch.is_grad_enabled())
            is_fresh = torch.is_tensor(output) and not name.endswith("_")
            return self.at_base(output) if is_stopped and is_fresh else output
        if name == "_set_grad_enabled" and not self.no_grad:
            return None
        is_read = name in ("item", "tolist", "__float__")
        args, kwargs = tree_map(lambda x: self.hold(x, is_read), (list(args), kwargs))
        if func is torch.nn.functional.embedding:
            args[1] = self.embedding_table(*args, **kwargs)
            return func(*args)
        if getattr(func, "__module__", "") == "torch.nn.functional":
            with self:  # one written in Python may detach, as gumbel_softmax does
                return torch.overrides.redispatch_function(func, types, tuple(args), kwargs)
        if torch.is_grad_enabled():
            return tree_map(self.hold, func(*args, **kwargs))
        tracked = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
        before = [(x, x.clone(), write_count(x)) for x in {id(x): x for x in tracked}.values()]
        output = func(*args, **kwargs)
        written = [(x, old) for x, old, writes in before if write_count(x) != writes]
        for x, old in written:  # autograd never sees such a write, so it adds a constant
            x.copy_(old + self.at_base(x - old))
        return output if written else tree_map(lambda y: self.hold(y, is_stopped=True), output)

    def embedding_table(self, indices: Any, table: Any, **options: Any) -> Any:
        """Its padding row gets no gradient, and `scale_grad_by_freq` gives other rows less."""
        if options.get("max_norm") is not None:  # it rescales rows unseen by autograd
            limits = options["max_norm"], options.get("norm_type", 2.0)
            rescaled = torch.embedding_renorm_(table.detach().clone(), indices, *limits)
            table = table + self.at_base(rescaled - table)
        share = table.new_ones(len(table), 1)
        if options.get("scale_grad_by_freq"):
            share /= indices.flatten().bincount(minlength=len(table)).clamp(min=1)[:, None]
        if options.get("padding_idx") is not None:
            share[options["padding_idx"]] = 0
        return self.at_base(table).lerp(table, share)
