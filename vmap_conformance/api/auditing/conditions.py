"""The arguments that an op needs to trigger its known faults. findings.toml has their causes.

For an op that is not listed here, any arguments may do, or only the tensors' values decide.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class OpCall(NamedTuple):
    """One call of an op under transforms."""

    name: str  # as in the expect files
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # each as one lane sees it
    batched: list[bool]  # for each tensor
    stack: list[str]  # vmap, forward and reverse, outermost first
    may_batch_cotangents: bool
    has_no_lanes: bool
    is_in_place: bool

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


Condition = Callable[[OpCall, str], bool]  # also given the check


def _no_dims(call: OpCall, check: str) -> bool:
    return any(isinstance(x, tuple | list) and not x for x in (*call.args, *call.kwargs.values()))


def _no_dims_or_a_lone_entry(call: OpCall, check: str) -> bool:
    return _no_dims(call, check) or call.tensors[0].numel() == 1


def _a_zero_dim_tensor(call: OpCall, check: str) -> bool:
    return any(tensor.dim() == 0 for tensor in call.tensors)


def _a_tensor_exponent(call: OpCall, check: str) -> bool:
    if check in ("jvp", "jacfwd"):
        return any(tensor.is_complex() for tensor in call.tensors)
    return len(call.tensors) > 1


def _a_padding_row(call: OpCall, check: str) -> bool:
    """The recorded fault of forward mode is documented behaviour, so only vmap counts."""
    return "vmap" in check and all(call.batched) and call.argument(2, "padding_idx") is not None


def _a_threshold_of_zero(call: OpCall, check: str) -> bool:
    return call.argument(1, "lambd") == 0


def _a_large_eps(call: OpCall, check: str) -> bool:
    return (call.argument(3, "eps") or 0) > 1e-8


def _ranks_that_differ(call: OpCall, check: str) -> bool:
    """A second derivative is wrong for any arguments, and a first one for some ranks."""
    a, b, *_ = call.tensors
    is_higher = check.count("_") > check.count("vmap")
    return is_higher or (a.dim() != b.dim() and (a.dim(), b.dim()) != (2, 1))


def _a_weight_in_reverse_mode(call: OpCall, check: str) -> bool:
    is_second_over_reverse = check in ("hessian", "jacrev_jacrev", "backward_vmap_grad")
    return not is_second_over_reverse or any(x.requires_grad for x in call.tensors[1:])


def _dropout(call: OpCall, check: str) -> bool:
    return bool(call.argument(4, "dropout_p"))


_CONDITIONS: dict[str, Condition] = {
    name: condition
    for names, condition in {
        "all any fft.fft2 fft.fftn fft.ifft2 fft.ifftn": _no_dims,
        "std std_mean var var_mean": _no_dims_or_a_lone_entry,
        "roll index_select index_copy": _a_zero_dim_tensor,
        "pow float_power __rpow__": _a_tensor_exponent,
        "embedding": _a_padding_row,
        "hardshrink softshrink": _a_threshold_of_zero,
        "cosine_similarity": _a_large_eps,
        "linalg.solve linalg.solve_ex linalg.lstsq": _ranks_that_differ,
        "layer_norm batch_norm instance_norm": _a_weight_in_reverse_mode,
        "scaled_dot_product_attention": _dropout,
    }.items()
    for name in names.split()
}


def could_trigger(call: OpCall, check: str) -> bool:
    condition = _CONDITIONS.get(call.name.removeprefix("nn.functional."))
    return condition is None or condition(call, check)
