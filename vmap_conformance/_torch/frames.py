"""Tells what part of torch a Python frame belongs to, by torch's private file layout."""

import os
from types import FrameType

import torch

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_PLUMBING = "_ overrides.py autograd nn/modules/module.py nn/utils/stateless.py utils/_"
_TRANSFORMS = "_functorch autograd/forward_ad.py autograd/__init__.py"
# The functions of torch.func that call the user's function, which may itself be one of torch's.
_CALL_THE_USERS_FUNCTION = (
    "_flat_vmap",
    "grad_and_value_impl",
    "_vjp_with_argnums",
    "_jvp_with_argnums",
    "functional_call",
)


def _paths(prefixes: str) -> tuple[str, ...]:
    return tuple(_TORCH + os.path.normpath(prefix) for prefix in prefixes.split())


_PLUMBING_PATHS, _TRANSFORM_PATHS = _paths(_PLUMBING), _paths(_TRANSFORMS)


def is_in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def is_in_public_torch(frame: FrameType) -> bool:
    """In code that a user would recognise, such as a layer, and not in the plumbing around it."""
    return is_in_torch(frame) and not frame.f_code.co_filename.startswith(_PLUMBING_PATHS)


def is_in_a_transform(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TRANSFORM_PATHS)


def is_in_vmap(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch._functorch.vmap"


def calls_the_users_function(frame: FrameType) -> bool:
    return frame.f_code.co_name in _CALL_THE_USERS_FUNCTION
