"""The arguments that a fault on record needs. The findings give the cause of each.

An op that is not listed here may meet its faults with any arguments, or by its data alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Use(NamedTuple):
    """One call of an op under transforms."""

    name: str  # as the record has it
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


Condition = Callable[[Use, str], bool]  # also given the check


def _no_dims(use: Use, check: str) -> bool:
    return any(isinstance(x, tuple | list) and not x for x in (*use.args, *use.kwargs.values()))


def _no_dims_or_a_lone_entry(use: Use, check: str) -> bool:
    return _no_dims(use, check) or use.tensors[0].numel() == 1


def _a_zero_dim_tensor(use: Use, check: str) -> bool:
    return any(tensor.dim() == 0 for tensor in use.tensors)


def _a_tensor_exponent(use: Use, check: str) -> bool:
    if check in ("jvp", "jacfwd"):
        return any(tensor.is_complex() for tensor in use.tensors)
    return len(use.tensors) > 1


def _a_padding_row(use: Use, check: str) -> bool:
    """In forward mode the record differs from reverse mode as documented."""
    return "vmap" in check and all(use.batched) and use.argument(2, "padding_idx") is not None


def _a_threshold_of_zero(use: Use, check: str) -> bool:
    return use.argument(1, "lambd") == 0


def _a_large_eps(use: Use, check: str) -> bool:
    return (use.argument(3, "eps") or 0) > 1e-8


def _ranks_that_differ(use: Use, check: str) -> bool:
    """Or a second derivative, which is wrong for any arguments."""
    a, b, *_ = use.tensors
    is_higher = check.count("_") > check.count("vmap")
    return is_higher or (a.dim() != b.dim() and (a.dim(), b.dim()) != (2, 1))


def _a_weight_in_reverse_mode(use: Use, check: str) -> bool:
    is_second_over_reverse = check in ("hessian", "jacrev_jacrev", "backward_vmap_grad")
    return not is_second_over_reverse or any(x.requires_grad for x in use.tensors[1:])


def _dropout(use: Use, check: str) -> bool:
    return bool(use.argument(4, "dropout_p"))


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


def could_meet(use: Use, check: str) -> bool:
    condition = _CONDITIONS.get(use.name.removeprefix("nn.functional."))
    return condition is None or condition(use, check)
