"""How particular ops must be treated. No other part of the sweep branches on an op's name."""

from enum import Flag, auto
from fnmatch import fnmatchcase
from typing import NamedTuple


class Trait(Flag):
    NONE = 0
    UNINITIALISED = auto()  # compare shape and dtype only
    NEEDS_STRIDES = auto()  # it may reject strides, if the loop over the same lanes does too
    ADDRESSES_STORAGE = auto()  # batch it only densely on dim 0, so that lanes keep their strides
    TRUSTS_ITS_INPUT = auto()  # it does not check shapes or dims, so mutate neither
    READS_PAST_ITS_INPUT = auto()  # pad each input in memory with copies of itself
    GROWS_UNINITIALISED = auto()  # keep no mutant whose output is larger than the input
    ERRATIC_ON_ZEROS = auto()  # give it no exact zeros
    TRUSTS_ITS_INDICES = auto()  # give it no index, offset or length out of range
    LOOPS_BY_VALUE = auto()  # give it no NaN, infinity or huge value
    NEEDS_GENERIC_VALUES = auto()  # give it no ties, edges or operands far apart
    IGNORES_A_TRIANGLE = auto()  # also differentiate it without its `gradcheck_wrapper`
    OWN_DERIVATIVE = auto()  # its derivative is a convention, so skip finite differences
    HOOKS_BACKWARD = auto()  # check only one derivative, in reverse mode
    MAY_STOP_GRADIENTS = auto()  # finite differences must hold constant what it detaches
    COMPILES = auto()  # it runs on dynamo, as a compiled function or `torch.cond` does
    UNDEFINED_DERIVATIVE = auto()  # check no derivatives
    WRITES_CAPTURED_STATE = auto()  # it changes a tensor that is none of its arguments
    USERS_OWN = auto()  # a user's op, which is not blamed for torch's faults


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
    Quirk(Trait.GROWS_UNINITIALISED, "resize_ resize_as_", "New elements are not initialised."),
    Quirk(
        Trait.NEEDS_STRIDES,
        "view view_as view_as_complex view_copy",
        "They are documented to refuse strides that they cannot reinterpret.",
    ),
    Quirk(
        Trait.NEEDS_STRIDES,
        "native_group_norm",
        "The raw op demands contiguous input, which group_norm provides.",
    ),
    Quirk(
        Trait.TRUSTS_ITS_INPUT,
        "native_batch_norm _native_batch_norm_legit _batch_norm_with_update _segment_reduce.* "
        "max_pool2d_with_indices_backward lu_unpack linalg.ldl_solve lstm gru rnn_tanh rnn_relu "
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu _weight_norm _grouped_mm "
        "nn.functional.ctc_loss.extended nn.TransformerEncoder* torch.ops.aten._reshape_alias "
        "torch.ops.aten.native_group_norm_backward torch.ops.aten.masked_select_backward",
        "Given shapes that do not fit, they read or write out of bounds instead of raising.",
    ),
    Quirk(
        Trait.TRUSTS_ITS_INPUT,
        "_softmax_backward_data NumpyTakeAutogradFunction NumpyTakeCustomOp",
        "One argument must be computed from another (a softmax, an inverse permutation).",
    ),
    Quirk(
        Trait.READS_PAST_ITS_INPUT,
        "lu_solve linalg.lu_solve",
        "The eager kernel steps through the pivots by the stride of a dim of size 1, so out of "
        "bounds. Only if valid pivots lie there is the wrong result the same in every run.",
    ),
    Quirk(
        Trait.ERRATIC_ON_ZEROS,
        "linalg.lstsq linalg.lstsq.grad_oriented",
        "Given a column of zeros, the eager gelsy driver differs from one call to the next.",
    ),
    Quirk(
        Trait.ADDRESSES_STORAGE,
        "as_strided as_strided.partial_views as_strided_copy as_strided_scatter resize_ resize_as_ "
        "torch.ops.aten._reshape_alias",
        "They read the storage, so a lane with other strides is another input.",
    ),
    Quirk(
        Trait.ADDRESSES_STORAGE,
        "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
        "The raw kernel assumes a last stride of 1, which scaled_dot_product_attention ensures.",
    ),
    Quirk(
        Trait.ADDRESSES_STORAGE,
        "torch.ops.aten.native_group_norm_backward",
        "The raw kernel assumes contiguous tensors, which autograd gives it.",
    ),
    Quirk(
        Trait.MAY_STOP_GRADIENTS,
        "nn.functional.embedding.extended",
        "padding_idx is documented to alter the gradient.",
    ),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "normal normal.number_mean",
        "A draw is not reparametrised: its derivative by mean and std is defined to be zero.",
    ),
    Quirk(
        Trait.UNDEFINED_DERIVATIVE,
        "nn.functional.max_unpool?d",
        "Their samples repeat indices, which is undefined. The .grad variants do not.",
    ),
    Quirk(
        Trait.LOOPS_BY_VALUE,
        "special.*_polynomial_* special.zeta poisson binomial _standard_gamma _sample_dirichlet",
        "They loop until a value is used up or a draw is accepted, which NaN or infinity never is.",
    ),
    Quirk(
        Trait.NEEDS_GENERIC_VALUES,
        "linalg.* cholesky* logdet lu lu_solve pinverse qr svd triangular_solve *_lowrank",
        "Equal entries make the rank or an eigenvalue degenerate, where the result is arbitrary.",
    ),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "nextafter",
        "It is a staircase, so its slope is a convention: 1, or 0 where its operands meet.",
    ),
    Quirk(
        Trait.IGNORES_A_TRIANGLE,
        "triangular_solve",
        "It is documented to read one triangle, so its derivative by the other is zero.",
    ),
    Quirk(
        Trait.TRUSTS_ITS_INDICES,
        "_unsafe_* lu_solve linalg.lu_solve nn.functional.ctc_loss*",
        "They use their indices unchecked, and would write out of bounds.",
    ),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "nn.TransformerEncoder*",
        "Without grad they run a fused kernel that reads an additive mask as a boolean one, so "
        "finite differences would see another function.",
    ),
    Quirk(Trait.TRUSTS_ITS_INPUT, "*.out *.tensor_out", "They resize an `out` of another shape."),
    Quirk(
        Trait.OWN_DERIVATIVE | Trait.HOOKS_BACKWARD,
        "register_hook nn.Module.register_full_backward_hook",
        "Their hook reverses the gradient, so that the result shows whether it ran.",
    ),
    Quirk(Trait.OWN_DERIVATIVE, "to_sparse", "Its gradient is masked to the stored entries."),
    Quirk(
        Trait.OWN_DERIVATIVE,
        "ScaleGradGenVmapAutogradFunction ZeroGradientsGenVmapAutogradFunction",
        "They exist to show that a custom backward is honoured, so theirs is not the derivative.",
    ),
)

# Options that state a promise about the data, or leave the result open. They are never flipped.
CONTRACT_OPTIONS = frozenset(
    [
        *("assume_unique", "hermitian", "include_last_offset", "unsafe"),  # promises
        *("sorted", "stable", "full_matrices", "some"),  # the order or a basis is left open
        *("scale_grad_by_freq", "sparse", "sparse_grad", "requires_grad"),  # another gradient
        *("inplace", "pin_memory", "non_blocking"),  # not about the values
    ]
)
# Schemas say only `str`. The eager op rejects the choices that are meant for another op.
ENUMERATED_OPTIONS = {
    "reduction": ("none", "mean", "sum"),
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "norm": ("forward", "backward", "ortho"),
    "interpolation": ("linear", "lower", "higher", "midpoint", "nearest"),
    "padding_mode": ("zeros", "border", "reflection"),
    "pad_mode": ("constant", "reflect", "replicate", "circular"),
    "side": ("left", "right"),
    "UPLO": ("L", "U"),
}


def traits_of(name: str) -> Trait:
    traits = Trait.NONE
    for quirk in QUIRKS:
        if any(fnmatchcase(name, pattern) for pattern in quirk.ops.split()):
            traits |= quirk.trait
    return traits
