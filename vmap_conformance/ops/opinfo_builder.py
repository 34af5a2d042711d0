"""Makes an OpInfo from a function and a generator of its samples."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.testing import make_tensor

from vmap_conformance._torch.opinfo_db import opinfo_class

OpInfo, SampleInput, ErrorInput = map(opinfo_class, ("OpInfo", "SampleInput", "ErrorInput"))
Make = Callable[..., Tensor]  # takes a shape, and the options of `make_tensor`
Samples = Iterator[Any]


def opinfo(name: str, op: Any, samples: Callable[[Make], Samples], **fields: Any) -> Any:
    def sample_inputs(info: Any, device: str, dtype: torch.dtype, requires_grad: bool) -> Samples:
        options: dict[str, Any] = {"device": device, "dtype": dtype, "requires_grad": requires_grad}
        return samples(partial(make_tensor, low=-1, high=1, **options))

    fields = {"method_variant": None, "inplace_variant": None, **fields}
    dtypes = opinfo_class("_dispatch_dtypes")(fields.pop("dtypes", (torch.float32, torch.float64)))
    return OpInfo(name, op=op, dtypes=dtypes, sample_inputs_func=sample_inputs, **fields)


def extended(name: str, samples: Callable[[Make], Samples], **fields: Any) -> Any:
    """A second OpInfo for a function that has one, under the variant name `extended`."""
    op = attrgetter(name)(torch)
    return opinfo(name, op, samples, variant_test_name="extended", **fields)
