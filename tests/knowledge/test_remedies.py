"""Each remedy is followed: the call fails, its traceback finds the remedy, and the remedy works."""

import copy
import traceback
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.autograd.functional import hessian as plain_hessian
from torch.autograd.functional import jacobian
from torch.distributions import MultivariateNormal, Normal
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import batch_rules
from vmap_conformance.knowledge.known_issues import known_issues
from vmap_conformance.knowledge.pitfalls import PITFALLS
from vmap_conformance.knowledge.refusals import REFUSALS

pytestmark = pytest.mark.filterwarnings("ignore")

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    X, IMAGES = torch.randn(4, 3), torch.randn(2, 1, 3, 2, 2)
    LINEAR, GRU, LSTM = nn.Linear(3, 3), nn.GRU(3, 2), nn.LSTM(3, 2)
    ADAPTIVE = nn.AdaptiveLogSoftmaxWithLoss(3, 3, [1], div_value=1)
    DECODER = nn.TransformerDecoder(nn.TransformerDecoderLayer(3, 1, 4, dropout=0), 1)
x, Z, LABELS = X[0], X[0] + 1j, tensor([0, 1, 2, 0])
PARAMS, SPARSE = dict(LINEAR.named_parameters()), X.relu().to_sparse()


class Story(NamedTuple):
    fails: Callable  # given a vmap
    follows: Callable
    gives: Callable


def loop(f):
    return lambda *batches: torch.stack([f(*lane) for lane in zip(*batches)])


def within(context, call, *args):
    with context:
        return call(*args)


def summed(f):
    return lambda *args: f(*args).sum()


def mapped(f, mended, batch=X):
    """vmap raises on `f`, and on `mended` gives what a loop of `f` does."""
    return Story(lambda v: v(f)(batch), lambda: vmap(mended)(batch), lambda: loop(f)(batch))


def differentiated(f, mended, at=x):
    return Story(lambda _: jacrev(f)(at), lambda: jacrev(mended)(at), lambda: jacobian(f, at))


class Old(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, slope: 2 * slope)


class New(Old):
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda *_: None)


class Generated(New):
    generate_vmap_rule = True


class Forward(Generated):
    jvp = staticmethod(lambda ctx, tangent: 2 * tangent)


class Detaching(Generated):
    backward = staticmethod(lambda ctx, slope: 2 * slope.detach())


class InNumPy(New):
    forward = staticmethod(lambda x: torch.from_numpy(2 * x.numpy()))
    vmap = staticmethod(lambda info, dims, x: (InNumPy.apply(x), dims[0]))


@torch.library.custom_op("remedies::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_autograd(lambda ctx, slope: 2 * slope)


class Wrapped(New):
    forward = staticmethod(lambda x: double(x))


class LittleMemory(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.numel() > 20:
            raise torch.OutOfMemoryError("out of memory")
        return result


def hooked(removes):
    layer = copy.deepcopy(LINEAR)
    handle = layer.register_full_backward_hook(lambda *_: None)
    if removes:
        handle.remove()
    return layer


def packed(x):
    return pad_packed_sequence(GRU(pack_padded_sequence(x, tensor([2, 1])))[0])[0]


def attention(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3).square().sum()


def lstm(x):
    return LSTM(x)[0]


def normed(x, cast=lambda y: y):
    with torch.autocast("cpu", torch.bfloat16):
        return F.layer_norm(cast(x.bfloat16()), (3,), PARAMS["bias"], PARAMS["bias"]).float()


def lazy(calls_first):
    layer = nn.LazyLinear(2, bias=False)
    if calls_first:
        layer(x)
    return lambda x: layer(x * 0)


def leaked(vmap):
    kept = []
    vmap(lambda x: kept.append(x.sin()) or x)(X)
    return kept[0] + 1


def counting(x, count):
    count.add_(1)
    return x.sin()


def slope_by_autograd(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x)[0]


def filled(x, y):
    y[1:] = x[1:]
    return y


def script(source="def f(x):\n    return x.sin() * x + x + x\n"):
    return torch.jit.CompilationUnit(source).f


def formula(x):
    return x.sin() * x + x + x


def compiled(f):
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def on_meta(state):
    return functional_call(nn.BatchNorm1d(3, device="meta").eval(), state, X)


def loss(x, label):
    return F.cross_entropy(x[None], label)


def square(z):
    return torch.view_as_real(torch.view_as_complex(z) ** 2)


def normal(x, validates):
    return MultivariateNormal(x, x.exp().diag(), validate_args=validates).log_prob(0 * x)


def picked(encode):
    return lambda label: grad(lambda x: (encode(label) * x).sum())(x)


def assigned(weight):
    layer = copy.deepcopy(LINEAR)
    layer.weight = weight
    return layer(x)


TIED, NORM = nn.Sequential(LINEAR, LINEAR), nn.BatchNorm1d(3).eval()
NORM_STATE = dict(NORM.named_parameters()), dict(NORM.named_buffers())
MASK, STEPS = tensor([[1, 1], [1, 0]])[..., None], X.view(2, 2, 3)
STORIES = {
    "checkpoint": differentiated(lambda x: checkpoint(LINEAR, x, use_reentrant=False), LINEAR),
    "backward-hook": differentiated(hooked(False), hooked(True)),
    "custom-op": differentiated(double, lambda x: Wrapped.apply(x)),
    "compiled-inside": Story(
        lambda _: grad(summed(compiled(formula)))(x),
        lambda: compiled(grad(summed(formula)))(x),
        lambda: jacobian(summed(formula), x),
    ),
    "parallel-wrapper": Story(
        lambda _: functional_call(nn.DataParallel(LINEAR), {}, x),
        lambda: functional_call(nn.DataParallel(copy.deepcopy(LINEAR)).module.cpu(), PARAMS, x),
        lambda: LINEAR(x),
    ),
    "torchs-function": mapped(nn.CrossMapLRN2d(3, 1e-6), nn.LocalResponseNorm(3, 1e-6), IMAGES),
    "legacy-vmap": Story(
        lambda _: jacobian(Detaching.apply, x, vectorize=True),
        lambda: jacrev(Detaching.apply)(x),
        lambda: 2 * torch.eye(3),
    ),
    "torchscript": Story(
        lambda _: [jacrev(f)(x) for f in [script()] * 3],
        lambda: jacrev(formula)(x),
        lambda: jacobian(script(), x),
    ),
    "packed-sequence": differentiated(packed, lambda x: GRU(x)[0] * MASK, STEPS),
    "fused-rnn": Story(
        lambda _: jacfwd(lstm)(X),
        lambda: within(torch.backends.mkldnn.flags(enabled=False), jacfwd(lstm), X),
        lambda: jacobian(lstm, X),
    ),
    "fused-attention": Story(
        lambda _: hessian(attention)(X),
        lambda: within(sdpa_kernel(SDPBackend.MATH), hessian(attention), X),
        lambda: within(sdpa_kernel(SDPBackend.MATH), plain_hessian, attention, X),
    ),
    "causal-mask-test": mapped(
        lambda mask: DECODER(X[:2], X, tgt_mask=mask),
        lambda mask: DECODER(X[:2], X, tgt_mask=mask, tgt_is_causal=False),
        X.view(3, 2, 2),
    ),
    "adaptive-softmax": mapped(
        lambda labels: ADAPTIVE(X[:2], labels).output,
        lambda labels: ADAPTIVE.log_prob(X[:2]).gather(1, labels[:, None])[:, 0],
        LABELS.view(2, 2),
    ),
    "embedding-max-norm": mapped(
        lambda rows: F.embedding(rows, X.clone(), max_norm=0.5),
        lambda rows: F.embedding(rows, X).renorm(2, 0, 0.5),
        LABELS.view(2, 2),
    ),
    "instance-norm-statistics": mapped(
        nn.InstanceNorm1d(2, track_running_stats=True), nn.InstanceNorm1d(2), STEPS
    ),
    "random-fill": Story(
        lambda vmap: vmap(lambda x: Normal(x, 1e-9).rsample(), randomness="different")(X),
        lambda: vmap(lambda x: x + 1e-9 * torch.randn_like(x), randomness="different")(X),
        lambda: X,
    ),
    "same-draws-of-a-batch": Story(
        lambda vmap: vmap(torch.bernoulli, randomness="same")((X > 0).float()),
        lambda: vmap(lambda p: torch.rand(p.shape) < p, randomness="same")((X > 0).float()),
        lambda: X > 0,
    ),
    "distribution-checks": mapped(lambda x: normal(x, True), lambda x: normal(x, False)),
    "one-hot-checks": mapped(
        picked(lambda label: F.one_hot(label, 3)),
        picked(lambda label: label[..., None] == torch.arange(3)),
        LABELS,
    ),
    "write-too-large": mapped(lambda x: torch.ones(3).add_(x), lambda x: x.new_ones(3).add_(x)),
    "ragged-lanes": Story(
        lambda vmap: vmap(torch.bincount)(LABELS.view(2, 2)),
        lambda: vmap(lambda x: x.bincount(minlength=3))(LABELS.view(2, 2)),
        lambda: tensor([[1, 1, 0], [1, 0, 1]]),
    ),
    "assigned-parameter": Story(
        lambda vmap: vmap(assigned)(X[None, :3]),
        lambda: vmap(lambda weight: functional_call(LINEAR, {"weight": weight}, x))(X[None, :3]),
        lambda: F.linear(x, X[:3], LINEAR.bias)[None],
    ),
    "batch-norm-training": Story(
        lambda vmap: vmap(nn.BatchNorm1d(3))(STEPS),
        lambda: vmap(torch.func.replace_all_batch_norm_modules_(nn.BatchNorm1d(3)))(STEPS),
        lambda: loop(nn.BatchNorm1d(3))(STEPS),
    ),
    "lazy-module": Story(
        lambda vmap: vmap(lazy(False))(X), lambda: vmap(lazy(True))(X), lambda: torch.zeros(4, 2)
    ),
    "function-without-vmap": mapped(lambda x: New.apply(x), lambda x: Generated.apply(x)),
    "function-without-jvp": Story(
        lambda _: jacfwd(Generated.apply)(x),
        lambda: jacfwd(Forward.apply)(x),
        lambda: 2 * torch.eye(3),
    ),
    "data-attribute": mapped(lambda x: x.data + 1, lambda x: x.detach() + 1),
    "no-storage": mapped(InNumPy.forward, lambda x: InNumPy.apply(x)),
    "escaped-tensor": Story(leaked, lambda: vmap(torch.sin)(X) + 1, lambda: X.sin() + 1),
    "mixed-precision": Story(
        lambda vmap: vmap(grad(summed(normed)))(X),
        lambda: vmap(grad(summed(lambda x: normed(x, torch.Tensor.float))))(X),
        lambda: loop(lambda x: jacobian(summed(normed), x))(X),
    ),
    "sparse": differentiated(
        lambda x: torch.sparse.mm(SPARSE, x), SPARSE.to_dense().matmul, X[:3, :2]
    ),
    "out-of-memory": Story(
        lambda vmap: within(LittleMemory(), vmap(lambda x: x.outer(x).sum()), X),
        lambda: within(LittleMemory(), vmap(lambda x: x.outer(x).sum(), chunk_size=2), X),
        lambda: X.sum(1) ** 2,
    ),
    "requires-grad-hidden": mapped(
        lambda x: torch.autograd.grad(LINEAR(x).sum(), LINEAR.weight)[0],
        lambda x: grad(lambda w: F.linear(x, w).sum())(LINEAR.weight),
    ),
    "view-of-a-batch": Story(
        lambda vmap: vmap(lambda x: x.view(-1), 1)(STEPS),
        lambda: vmap(lambda x: x.reshape(-1), 1)(STEPS),
        lambda: STEPS.transpose(0, 1).flatten(1),
    ),
    "overwritten-for-backward": Story(
        lambda _: jacrev(lambda x: x.exp().add_(1))(x),
        lambda: jacrev(lambda x: x.exp() + 1)(x),
        lambda: x.exp().diag(),
    ),
    "inference-mode": Story(
        lambda _: vmap(LINEAR)(within(torch.inference_mode(), X.clone)),
        lambda: vmap(LINEAR)(within(torch.no_grad(), X.clone)),
        lambda: LINEAR(X),
    ),
    "memory-format": mapped(
        lambda x: x.contiguous(memory_format=torch.channels_last), torch.Tensor.contiguous, IMAGES
    ),
    "one-hot-classes": mapped(F.one_hot, lambda x: F.one_hot(x, 2), MASK[..., 0]),
    "out-argument": mapped(lambda x: torch.sin(x, out=torch.empty_like(x)), torch.sin),
    "missing-batch-dim": Story(
        lambda vmap: vmap(loss)(X, LABELS),
        lambda: vmap(lambda x, label: loss(x, label.unsqueeze(0)))(X, LABELS),
        lambda: F.cross_entropy(X, LABELS, reduction="none"),
    ),
    "in-dims": Story(
        lambda vmap: vmap(torch.add)(X, x), lambda: vmap(torch.add, (0, None))(X, x), lambda: X + x
    ),
    "out-dims": Story(
        lambda vmap: vmap(lambda y: (y, x), out_dims=None)(X),
        lambda: vmap(lambda y: (y, x), out_dims=(0, None))(X),
        lambda: (X, x),
    ),
    "scalar-output": Story(
        lambda _: grad(lambda x: (x.sum(), x))(x),
        lambda: grad(lambda x: (x.sum(), x), has_aux=True)(x),
        lambda: (torch.ones(3), x),
    ),
    "differentiated-argument": Story(
        lambda _: grad(summed(torch.mul))(LABELS[:3], x),
        lambda: grad(summed(torch.mul), argnums=1)(LABELS[:3], x),
        lambda: LABELS[:3].float(),
    ),
    "complex-jacobian": Story(
        lambda _: jacrev(torch.square)(Z),
        lambda: jacrev(square)(torch.view_as_real(Z)),
        lambda: jacobian(square, torch.view_as_real(Z)),
    ),
    "jvp-arguments": Story(
        lambda _: jvp(torch.sin, x, x), lambda: jvp(torch.sin, (x,), (x,))[1], lambda: x * x.cos()
    ),
    "tied-weights": Story(
        lambda _: functional_call(TIED, {"0.bias": X[0], "1.bias": X[1]}, x),
        lambda: functional_call(TIED, dict(TIED.named_parameters()), x),
        lambda: TIED(x),
    ),
    "meta-module": Story(
        lambda _: functional_call(nn.PReLU(device="meta"), {}, X) + X,
        lambda: on_meta(NORM_STATE),
        lambda: NORM(X),
    ),
    "no-forward-ad": Story(
        lambda _: jacfwd(F.pdist)(X), lambda: jacrev(F.pdist)(X), lambda: jacobian(F.pdist, X)
    ),
    "no-derivative": Story(
        lambda _: grad(summed(lambda y: torch.heaviside(y, y)))(x),
        lambda: grad(summed(lambda y: (y.sign() + 1) / 2))(x),
        lambda: torch.zeros(3),
    ),
    "data-dependent": mapped(
        lambda x: x if x.sum() > 0 else -x, lambda x: torch.where(x.sum() > 0, x, -x)
    ),
    "randomness": Story(
        lambda vmap: vmap(F.dropout)(X),
        lambda: vmap(lambda x: F.dropout(x, 1 - 1e-9), randomness="different")(X),
        lambda: torch.zeros(4, 3),
    ),
    "no-rule": mapped(lambda y: y * torch.equal(y, x), lambda y: y * (y == x).all()),
    "no-setup-context": mapped(lambda x: Old.apply(x), lambda x: Generated.apply(x)),
    "non-tensor-output": Story(
        lambda vmap: vmap(lambda x: (x, 3))(X),
        lambda: vmap(lambda x: (x, tensor(3)))(X),
        lambda: (X, tensor([3] * 4)),
    ),
    "not-implemented": Story(
        lambda vmap: vmap(lambda x: x.clone().resize_(2), 1)(X),
        lambda: loop(lambda x: x.clone().resize_(2))(X.T.contiguous()),
        lambda: X.T[:, :2],
    ),
    "shared-write": mapped(
        lambda x: filled(x, torch.zeros(3)), lambda x: filled(x, x.new_zeros(3))
    ),
    "captured-write": Story(
        lambda _: (lambda count: jacrev(lambda x: counting(x, count))(x))(tensor(0)),
        lambda: jacrev(counting)(x, tensor(0)),
        lambda: x.cos().diag(),
    ),
    "saved-tensor-hooks": differentiated(
        lambda x: within(torch.autograd.graph.save_on_cpu(), torch.sin, x), torch.sin
    ),
    "plain-autograd": mapped(slope_by_autograd, grad(summed(torch.sin))),
}
# A pitfall comes before these refusals for every message of theirs, with the same remedy.
SHADOWED = {"shared-running-stats", "custom-op-grad"}
OBSTACLES = [each for each in (*PITFALLS, *REFUSALS) if each.workaround and each.id not in SHADOWED]


def agree(got, want, obstacle):
    assert_close(got, want, **{"rtol": 0.05, "atol": 0.01} if "precision" in obstacle.id else {})


@pytest.mark.parametrize("obstacle", OBSTACLES, ids=lambda each: each.id)
def test_the_error_leads_to_its_remedy(obstacle):
    try:
        STORIES[obstacle.id].fails(vmap)
    except Exception:
        assert known_issues().quoted_in(" ".join(traceback.format_exc().split()))[0] is obstacle
    else:
        assert not torch.__version__.startswith("2.13")
        pytest.skip("this torch runs the call")


def test_a_users_own_read_beside_one_hot_is_not_blamed_on_it():
    with pytest.raises(RuntimeError) as caught:
        vmap(lambda y: F.one_hot(tensor(1), 3) * float(y.sum()))(X)
    pasted = " ".join("".join(traceback.format_exception(caught.value)).split())
    assert known_issues().quoted_in(pasted)[0].id == "data-dependent"


@pytest.mark.parametrize("obstacle", OBSTACLES, ids=lambda each: each.id)
def test_following_the_remedy_succeeds(obstacle):
    story = STORIES[obstacle.id]
    agree(story.follows(), story.gives(), obstacle)


@pytest.mark.parametrize("obstacle", [o for o in OBSTACLES if o.with_rules], ids=lambda o: o.id)
def test_the_rules_repair_what_they_are_said_to(obstacle):
    story = STORIES[obstacle.id]
    with batch_rules.enabled():
        got = story.fails(batch_rules.vmap if "batch_rules.vmap" in obstacle.with_rules else vmap)
    agree(got, story.gives(), obstacle)
