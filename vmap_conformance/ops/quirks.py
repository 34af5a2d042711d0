"""Everything the harness knows about particular ops. No other module branches on an op's name."""

from enum import Flag, auto
from fnmatch import fnmatchcase
from typing import NamedTuple


class Trait(Flag):
    NONE = 0
    UNINITIALISED = auto()  # compare shape and dtype only
    NEEDS_STRIDES = auto()  # a refusal that the loop over the same strided lanes shares is fine
    ADDRESSES_STORAGE = auto()  # batch only in front and densely, so lanes lie as samples do
    TRUSTS_ITS_INPUT = auto()  # derive no samples that change shapes, indices or dtypes
    OWN_DERIVATIVE = auto()  # finite differences have no say
    USERS_OWN = auto()  # what only PyTorch could mend is no fault of this op


class Quirk(NamedTuple):
    trait: Trait
    ops: str  # globs, separated by spaces
    why: str


QUIRKS = (
    Quirk(
        Trait.UNINITIALISED,
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        "They return whatever the memory held.",
    ),
    Quirk(
        Trait.NEEDS_STRIDES,
        "view view_as view_as_complex view_copy",
        "They are documented to refuse strides that they cannot reinterpret.",
    ),
    Quirk(
        Trait.ADDRESSES_STORAGE,
        "as_strided as_strided.partial_views as_strided_copy as_strided_scatter resize_ resize_as_",
        "They read the storage, so a lane with other strides is another input.",
    ),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "nn.functional.embedding nn.functional.embedding_bag",
        "padding_idx, scale_grad_by_freq and max_norm are documented to alter the gradient.",
    ),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "ScaleGradGenVmapAutogradFunction ZeroGradientsGenVmapAutogradFunction",
        "They exist to show that a custom backward is honoured, so theirs is not the derivative.",
    ),
)


def traits_of(name: str) -> Trait:
    traits = Trait.NONE
    for quirk in QUIRKS:
        if any(fnmatchcase(name, pattern) for pattern in quirk.ops.split()):
            traits |= quirk.trait
    return traits
