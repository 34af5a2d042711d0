"""What a repair of a derivative must leave as it is, and where it must reach."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import batch_rules
from batch_rules import internals
from tests.batch_rules.rules.derivatives.cases import CASES, eye, randn, values

pytestmark = pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")


@pytest.fixture(autouse=True, scope="module")
def rules():
    with batch_rules.enabled():
        yield


def with_every_repair(function, *args):
    """The value and a tangent, from under a backward pass through forward mode."""

    def tangent(*args):
        return jvp(function, args, tuple(map(torch.ones_like, args)))

    return torch.func.vjp(tangent, *args)[0]


def with_first_entry(number):
    def spoil(x):
        x = x.clone()
        x.view(-1)[0] = number
        return x

    return spoil


VARIANTS = {
    "float32": lambda x: x.to(torch.complex64 if x.is_complex() else torch.float32),
    "bfloat16": lambda x: x if x.is_complex() else x.bfloat16(),
    "float16": lambda x: x if x.is_complex() else x.half(),
    "strided": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x.repeat_interleave(2)[::2],
    "nan": with_first_entry(torch.nan),
    "inf": with_first_entry(torch.inf),
    "huge": with_first_entry(1e200),
    "zero": torch.zeros_like,
    "empty": lambda x: x[:0],
    "0-d": lambda x: x.flatten()[0].to(torch.complex64 if x.is_complex() else torch.float32),
}
# LAPACK may crash on entries that are not finite, and these kernels on sizes that do not fit.
UNSAFE = {"eig": "nan inf huge", "weight_norm": "empty 0-d", "batch_norm_with": "empty 0-d"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_values_dtypes_and_errors_are_the_eager_ops(name):
    function, *args = CASES[name]
    unsafe = " ".join(listed for op, listed in UNSAFE.items() if name.startswith(op)).split()
    for variant in sorted(VARIANTS.keys() - unsafe):
        changed = list(map(VARIANTS[variant], args))
        try:
            want = function(*changed)
        except (RuntimeError, ValueError, IndexError):
            with pytest.raises((RuntimeError, ValueError, IndexError)):
                with_every_repair(function, *changed)
            continue
        try:
            got, tangent = with_every_repair(function, *changed)
        except torch.linalg.LinAlgError:
            # From 2.15 the repairs stand aside for torch's formulas, which need an inverse.
            assert internals.RELEASE >= (2, 15) and name.startswith(("slogdet", "logdet", "solve"))
            continue
        assert_close(got, want, equal_nan=True, msg=lambda text, v=variant: f"{v}: {text}")
        assert tangent.shape == want.shape, variant


@pytest.mark.parametrize("name", ["layer_norm", "det_ranks", "logcumsumexp_spread", "scatter_prod"])
def test_nested_vmaps_and_compile_give_the_loops_result(name):
    function, x, *rest = CASES[name]

    def curvature(x):
        def slope(x):
            return jvp(lambda x: function(x, *rest).sin().sum(), (x,), (x.cos(),))[1]

        return grad(slope)(x)

    lanes = torch.stack([x, x + randn(*x.shape)])
    want = torch.stack([curvature(lane) for lane in lanes])
    assert_close(vmap(vmap(curvature), 1)(lanes.expand(3, *lanes.shape))[:, 0], want)
    torch.compiler.reset()
    compiled = torch.compile(vmap(curvature), backend="aot_eager", fullgraph=True)
    assert_close(compiled(lanes), want)


def test_a_compiled_jvp_is_repaired():
    function, x = CASES["cholesky_inverse"]

    def tangent(x):
        return jvp(function, (x,), (x.cos(),))[1]

    assert_close(torch.compile(tangent, backend="aot_eager", fullgraph=True)(x), tangent(x))


class WrittenOutLayerNorm(nn.LayerNorm):
    def forward(self, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_a_physics_informed_network_trains_on_the_right_gradient(outer, inner):
    points = randn(5, 2)

    def gradients(norm):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 6), norm(6), nn.Tanh(), nn.Linear(6, 1, False)).double()
        laplacians = vmap(lambda x: outer(inner(net))(x)[0].trace())(points)
        (laplacians - points.sin().prod(1)).square().mean().backward()
        return [parameter.grad for parameter in net.parameters()]

    assert_close(gradients(nn.LayerNorm), gradients(WrittenOutLayerNorm))


def test_running_statistics_are_updated_once():
    x, got, want = randn(4, 2), [values(0, 0), values(1, 1)], [values(0, 0), values(1, 1)]
    hessian(lambda x: F.batch_norm(x, *got, training=True).sin().sum())(x)
    F.batch_norm(x, *want, training=True)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda w: F.embedding(torch.tensor([0, 1, 2]), w, padding_idx=1), randn(3, 2)),
        (lambda x: F.binary_cross_entropy(x, values(0, 1, 1), reduction="none"), values(0, 0, 1)),
        (lambda x: x.logit(0.25), values(0, 0.25, 0.75)),
        (lambda x: x.std(), values(1, 1)),
        (lambda x: x.logcumsumexp(0)[2:], values(-torch.inf, -torch.inf, 0, 0)),
        (lambda x: F.cosine_similarity(x, values(1, 2), 0, eps=0.5), values(0.5, 0)),
        (lambda x: x.scatter_reduce(0, torch.tensor([0, 0]), x, "amax"), values(1, 1)),
        (lambda A: torch.linalg.matrix_norm(A, "nuc"), values([1, 0], [0, 0])),
        (lambda x: x[0].fmax(x[1]), values(1, 1)),
        (lambda x: F.prelu(x, values(0.2, 0.3)), values([0, 0], [1, -1])),
        (lambda x: torch.atan2(*x), values([0, 1], [0, 2])),
        (lambda x: torch.clamp(*x), values([0, 1, 2], [1, 1, 1], [1, 1, 1])),
        (lambda x: torch.arctan2(*x), values([0, 1], [0, 2])),
        (lambda x: torch.clip(*x), values([0, 1, 2], [1, 1, 1], [1, 1, 1])),
    ],
    ids=[
        *("padding", "saturated", "logit", "std", "masked", "eps"),
        *("tie", "nuclear", "fmax", "prelu", "atan2", "clamp", "arctan2", "clip"),
    ],
)
def test_the_modes_agree_at_kinks_and_borders(function, x):
    want = jacrev(function)(x)
    assert_close(jacfwd(function)(x), want)
    for inner in (jacfwd, jacrev):  # a further derivative does not move the first
        assert_close(torch.func.vjp(inner(function), x)[0], want)
        assert_close(jvp(inner(function), (x,), (x,))[0], want)


def test_a_negative_base_has_no_derivative_by_its_exponent():
    x, y = values(-2), values(3)
    assert_close(jacrev(jacfwd(torch.pow))(x, y).item(), -12.0)
    assert jacrev(jacfwd(torch.pow, 1), 1)(x, y).isnan()


def test_a_tangent_has_the_dtype_of_its_value():
    x = torch.tensor(1.0)
    assert_close(jvp(lambda x: x * 1.5, (x,), (x,))[1], x * 1.5)


def test_plain_forward_mode_around_a_transform_counts():
    singular = values([0, 0], [1, 2])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(singular[None], eye(2)[None])
        assert_close(forward_ad.unpack_dual(vmap(torch.det)(dual)).tangent, values(2))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        return op(*args, **(kwargs or {}))


def test_per_sample_gradients_keep_the_fused_kernels():
    norm = nn.LayerNorm(3).double()
    params = {name: value.detach() for name, value in norm.named_parameters()}
    gradient = grad(lambda params, x: functional_call(norm, params, x).sin().sum(), (0, 1))
    with Recorder() as recorder:
        vmap(gradient, (None, 0))(params, randn(4, 3))
    assert {"aten::native_layer_norm", "aten::native_layer_norm_backward"} <= recorder.names
    assert "aten::rsqrt" not in recorder.names


def test_plain_autograd_is_untouched():
    x = randn(3, 3).requires_grad_()
    nodes = [y.grad_fn.name() for y in (F.layer_norm(x, (3,)), x.det(), x.logcumsumexp(0))]
    assert nodes == ["NativeLayerNormBackward0", "LinalgDetBackward0", "LogcumsumexpBackward0"]


def test_weight_norm_of_transposed_lanes_is_contiguous():
    def flat(v, g):
        return torch._weight_norm(v.mT, g, 1).view(-1)

    v, g = randn(2, 2, 2, 3), randn(2, 1, 3, 1)
    assert_close(vmap(flat)(v, g), torch.stack(list(map(flat, v, g))))


@pytest.mark.parametrize(
    ("function", "x", "of_the_repair"),
    [
        (torch.std, values(1, 2, 4), "aten::var.correction"),
        (lambda x: x.cumprod(0), values(1, 2, 4), "aten::constant_pad_nd"),
        (lambda A: torch.linalg.pinv(A, rtol=0.1), eye(2), "aten::linalg_inv_ex"),
    ],
    ids=["std", "cumprod", "pinv"],
)
def test_harmless_values_keep_torchs_formula(function, x, of_the_repair):
    with Recorder() as recorder:
        jacfwd(jacfwd(function))(x)
    assert of_the_repair not in recorder.names
