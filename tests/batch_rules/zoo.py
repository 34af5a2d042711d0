"""Small real models, and the ways in which people transform them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, vmap
from torch.utils._pytree import tree_leaves

from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance.transforms import forms


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[], tuple]  # the inputs of one sample


class Around(nn.Module):
    """A function of some layers and the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def floats(*shape):
    return lambda: (torch.randn(shape),)


def recurrent(kind, **options):
    return Model(lambda: Around(lambda rnn, x: rnn(x)[0], kind(6, 8, **options)), floats(5, 1, 6))


def cell(kind):
    return Model(lambda: Around(lambda c, x: tree_leaves(c(x, c(x)))[0], kind(6, 8)), floats(1, 6))


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)


def cnn(*middle):
    return Model(
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3), *(m() for m in middle)), floats(2, 2, 6, 6)
    )


def spatial_transformer(*space):
    def warp(locate, x):
        rank = len(space)
        theta = torch.eye(rank, rank + 1) + 0.1 * locate(x.flatten(1)).view(1, rank, rank + 1)
        return F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False)

    size = torch.Size(space).numel(), len(space) * (len(space) + 1)
    return Model(lambda: Around(warp, nn.Linear(*size)), floats(1, 1, *space))


def bag(mode):
    def draw():
        return torch.randint(20, (7,)), torch.tensor([0, 2, 5])

    return Model(
        lambda: Around(lambda b, *xs: b(*xs).tanh(), nn.EmbeddingBag(20, 6, mode=mode)), draw
    )


def pass_messages(send, update, x, sources, targets):
    messages = send(x[sources]).tanh()
    total = torch.zeros_like(x).index_add(0, targets, messages)
    largest = x.scatter_reduce(0, targets[:, None].expand_as(messages), messages, "amax")
    return update(total + largest).tanh()


def loss(function, target, width=5, steps=3):
    def make():
        return Around(lambda head, x, *y: function(head(x), *y), nn.Linear(4, width))

    return Model(make, lambda: (torch.randn(steps, 4), *target()))


def ctc(scores, labels):
    return F.ctc_loss(scores.log_softmax(-1)[:, None], labels[None], [len(scores)], [len(labels)])


def labels():
    return (torch.randint(5, (3,)),)


def with_padding():
    return torch.randn(1, 4, 8), torch.arange(4)[None] >= torch.randint(2, 5, ())


MODELS = {
    "transformer": Model(encoder_layer, floats(1, 4, 8)),
    "transformer, eval, padded": Model(
        lambda: Around(lambda f, x, m: f(x, src_key_padding_mask=m), encoder_layer()).eval(),
        with_padding,
    ),
    "transformer, eval, pre-norm": Model(
        lambda: encoder_layer(norm_first=True, activation="gelu").eval(), floats(1, 4, 8)
    ),
    "attention, eval": Model(
        lambda: Around(
            lambda f, x: f(x, x, x)[0], nn.MultiheadAttention(8, 2, batch_first=True)
        ).eval(),
        floats(1, 4, 8),
    ),
    "lstm": recurrent(nn.LSTM),
    "lstm, deep, projected": recurrent(nn.LSTM, num_layers=2, bidirectional=True, proj_size=3),
    "gru": recurrent(nn.GRU, bias=False, bidirectional=True),
    "rnn": recurrent(nn.RNN, num_layers=2),
    "lstm cell": cell(nn.LSTMCell),
    "gru cell": cell(nn.GRUCell),
    "cnn, group norm": cnn(lambda: nn.GroupNorm(2, 4), nn.ReLU, lambda: nn.MaxPool2d(2)),
    "cnn, batch norm": cnn(
        lambda: nn.BatchNorm2d(4, track_running_stats=False), nn.GELU, lambda: nn.AvgPool2d(2)
    ),
    "cnn, instance norm": cnn(
        lambda: nn.InstanceNorm2d(4, affine=True), nn.SiLU, lambda: nn.AdaptiveAvgPool2d(3)
    ),
    "patches": cnn(lambda: Around(lambda x: x.unfold(2, 2, 1).tanh())),
    **{f"embedding bag, {mode}": bag(mode) for mode in ("sum", "mean", "max")},
    "spatial transformer, 4-D": spatial_transformer(5, 4),
    "spatial transformer, 5-D": spatial_transformer(3, 4, 3),
    "message passing": Model(
        lambda: Around(pass_messages, nn.Linear(4, 4), nn.Linear(4, 2)),
        lambda: (torch.randn(5, 4), torch.randperm(5), torch.randint(5, (5,))),
    ),
    "cross entropy": loss(F.cross_entropy, labels),
    "mse": loss(F.mse_loss, floats(3, 5)),
    "bce with logits": loss(F.binary_cross_entropy_with_logits, lambda: (torch.rand(3, 5),)),
    "kl divergence": loss(
        lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"), floats(3, 5)
    ),
    "multi margin": loss(F.multi_margin_loss, labels),
    "ctc": loss(ctc, lambda: (torch.randint(1, 5, (2,)),), steps=6),
}


class Problem:
    """A model as a function of flat tensors: its parameters, then its inputs."""

    def __init__(self, model, lanes, dtype=torch.float64):
        def stacked(draw):
            batches = map(torch.stack, zip(*(draw() for _ in range(lanes))))
            return [x.detach().to(dtype) if x.is_floating_point() else x for x in batches]

        torch.manual_seed(0)
        self.module = model.make().to(dtype)
        self.names = [name for name, _ in self.module.named_parameters()]
        self.members = stacked(lambda: list(model.make().parameters()))
        self.batch = stacked(model.draw)
        self.params, self.sample = ([x[0] for x in xs] for xs in (self.members, self.batch))
        self.argnums = tuple(range(len(self.names)))

    def output(self, *tensors):
        return functional_call(
            self.module, dict(zip(self.names, tensors)), tensors[len(self.names) :]
        )

    def loss(self, *tensors):
        return self.output(*tensors).sin().sum()

    def over_samples(self):
        return (*[None] * len(self.params), *[0] * len(self.batch)), (*self.params, *self.batch)

    def over_members(self):
        return (*[0] * len(self.params), *[None] * len(self.batch)), (*self.members, *self.sample)

    def along_directions(self):
        """The loss as a function of two numbers that move every float it is given."""
        tensors = [*self.params, *self.sample]
        floating = [i for i, x in enumerate(tensors) if x.is_floating_point()]
        directions = {i: 0.3 * torch.randn(*tensors[i].shape, 2).double() for i in floating}
        return forms.along(self.loss, directions), (*tensors, torch.zeros(2).double())


def batched(over, differentiate):
    def pair(problem):
        in_dims, args = over(problem)
        real = plain = problem.output
        if differentiate:
            real = grad(problem.loss, problem.argnums)
            plain = forms.autograd_jacobian(problem.loss, problem.argnums)
        return vmap(real, in_dims), forms.loop(plain, in_dims), args

    return pair


def derivative(transform, order):
    def pair(problem):
        fn, args = problem.along_directions()
        last = (len(args) - 1,)
        plain = forms.autograd_jacobian(fn, last)
        # Several kernels have no double backward.
        return (
            transform(fn, last),
            forms.numeric_jacobian(plain, last, 1e-6) if order == 2 else plain,
            args,
        )

    return pair


USES = {
    "inference": batched(Problem.over_samples, False),
    "per-sample gradients": batched(Problem.over_samples, True),
    "ensemble": batched(Problem.over_members, False),
    "ensemble gradients": batched(Problem.over_members, True),
    "jacrev": derivative(jacrev, 1),
    "jacfwd": derivative(jacfwd, 1),
    "hessian": derivative(hessian, 2),
}


def status(model, use):
    """`pass`, `fallback`, `raises` or `wrong`."""
    with watching_fallbacks() as take_fallbacks:
        real, plain, args = USES[use](Problem(MODELS[model], lanes=3))
        want = plain(*args)
        try:
            got = real(*args)
        except RuntimeError:
            return "raises"
        limit = 1e-5 if use == "hessian" else 1e-9
        try:
            torch.testing.assert_close(got, want, rtol=limit, atol=limit)
        except AssertionError:
            return "wrong"
        return "fallback" if take_fallbacks() else "pass"
