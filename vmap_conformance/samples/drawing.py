"""Calls an op's sample generator once per lane, and zips the draws into samples."""

from collections.abc import Callable, Iterable
from itertools import islice

from torch import Tensor, contiguous_format

from vmap_conformance.ops.op import Example, Op
from vmap_conformance.ops.quirks import Trait
from vmap_conformance.ops.seeding import seed_globally
from vmap_conformance.samples.crash_reporter import CrashReporter
from vmap_conformance.samples.sample import LANES, Sample
from vmap_conformance.samples.template import Template, Tensors

# If the samples that are left out have this many elements, drawing them again is too slow.
_TOO_COSTLY_TO_REDRAW = 2_000_000


def draw_samples(
    op: Op, draw: Callable[[], Iterable[Example]], label: str, seed: int, reporter: CrashReporter
) -> tuple[list[Sample], int]:
    """Returns the samples, and the number left out for their size.

    If a later draw has other shapes or options than the first, that lane repeats the first.
    """
    reporter.announce("drawing samples")
    firsts: dict[int, tuple[Example, Template, Tensors]] = {}
    left_out = []
    seed_globally(op.device, seed, op.name, 0)
    for index, example in enumerate(draw()):
        template, tensors = Template.split(example.args, example.kwargs, op.unbatched)
        size = sum(tensor.numel() for tensor in tensors)
        if op.max_elements is not None and size > op.max_elements:
            left_out.append(size)
        else:
            firsts[index] = example, template, tensors

    lanes = {index: [tensors] * LANES for index, (_, _, tensors) in firsts.items()}
    has_tensors = any(tensors for _, _, tensors in firsts.values())
    for lane in range(1, LANES) if has_tensors and sum(left_out) < _TOO_COSTLY_TO_REDRAW else ():
        seed_globally(op.device, seed, op.name, lane)
        for index, example in enumerate(islice(draw(), max(firsts) + 1)):
            if index in firsts:
                template, tensors = Template.split(example.args, example.kwargs, op.unbatched)
                if _fits(template, tensors, *firsts[index][1:]):
                    lanes[index][lane] = tensors

    samples = [
        Sample(
            op,
            str(index) if label == "sample" else f"{label}{index}",
            f"{label} {index}",
            op.fn,
            template,
            tuple(tuple(_as_lane(op, tensor) for tensor in lane) for lane in lanes[index]),
            reporter,
            well_defined=example.well_defined,
            wrt=tuple(i for i, tensor in enumerate(tensors) if tensor.requires_grad),
        )
        for index, (example, template, tensors) in firsts.items()
    ]
    return samples, len(left_out)


def _as_lane(op: Op, tensor: Tensor) -> Tensor:
    if Trait.ADDRESSES_STORAGE in op.traits:  # a lane's storage must not depend on batching
        return tensor.detach().clone(memory_format=contiguous_format)
    return tensor.detach()


def _fits(template: Template, tensors: Tensors, first: Template, first_tensors: Tensors) -> bool:
    """Whether the tensors of a later draw can be passed in the first draw's call."""
    shapes = [[(t.shape, t.dtype) for t in draw] for draw in (tensors, first_tensors)]
    if shapes[0] != shapes[1] or template.arguments.keys() != first.arguments.keys():
        return False
    # Another dim or mode could make the tensors invalid; another float leaves them valid.
    return all(
        value == first.arguments[key]
        for key, value in template.arguments.items()
        if isinstance(value, int | str) and not isinstance(first.arguments[key], Tensor)
    )
