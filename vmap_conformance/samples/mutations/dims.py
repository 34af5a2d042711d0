"""Mutations of the arguments that name dims."""

from collections.abc import Callable, Iterator
from typing import Any

from vmap_conformance.ops.parameters import DIM_NAME
from vmap_conformance.samples.mutations.shapes import zero_dim_call
from vmap_conformance.samples.sample import Change, Sample
from vmap_conformance.samples.template import ArgumentKey


def other_dims(sample: Sample) -> Iterator[Sample]:
    """Flips the sign of each dim, and also tries the first and the last dim."""
    rank = _rank(sample)
    for key, value in _dim_arguments(sample):
        mirrored = _map_dims(value, lambda dim: dim - rank if dim >= 0 else dim + rank)
        ends = (0, -1, -rank) if isinstance(value, int) else ()
        for dims in [mirrored, *sorted(set(ends) - {value, mirrored} if ends else ())]:
            yield sample.with_argument(Change.DIM, key, dims)


def no_dims(sample: Sample) -> Iterator[Sample]:
    """`dim=[]` means all dims to some ops and none to others, and the rule must agree."""
    for key, value in _dim_arguments(sample):
        if not isinstance(value, int):
            yield sample.with_argument(Change.DIM, key, type(value)())


def zero_dim_call_along_a_dim(sample: Sample) -> Iterator[Sample]:
    """Makes every tensor 0-d and passes dim -1, which a 0-d tensor accepts."""
    dims = list(_dim_arguments(sample))
    for made in zero_dim_call(sample) if dims else ():
        for key, value in dims:
            made = made.with_argument(
                Change.RANK, key, -1 if isinstance(value, int) else type(value)([-1])
            )
        yield made


def dims_out_of_range(sample: Sample) -> Iterator[Sample]:
    """Dims just out of range, which become valid once the batch dim is added."""
    rank = _rank(sample)
    for key, value in _dim_arguments(sample):
        for dim in (rank, rank + 1, -rank - 1, -rank - 2):
            dims = dim if isinstance(value, int) else type(value)([*value[:-1], dim])
            yield sample.with_argument(Change.DIM, key, dims)


def _dim_arguments(sample: Sample) -> Iterator[tuple[ArgumentKey, Any]]:
    """The arguments that name dims. Without a signature, any int or list of ints may."""
    positions = sample.op.dim_arguments
    for key, value in sample.template.constants():
        dims = value if isinstance(value, list | tuple) else [value]
        is_dim = DIM_NAME.fullmatch(key) if isinstance(key, str) else key in (positions or ())
        if (is_dim or positions is None) and dims and all(type(dim) is int for dim in dims):
            yield key, value


def _map_dims(value: Any, change: Callable[[int], int]) -> Any:
    return change(value) if isinstance(value, int) else type(value)(map(change, value))


def _rank(sample: Sample) -> int:
    return max(1, sample.tensors[0].dim())
