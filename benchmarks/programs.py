"""Seeded random programs of several ops, each with a twin that has one planted fault."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[[Tensor], Tensor]

DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
SHAPES = (4,), (7,), (2, 3), (3, 4), (2, 8)
SCALES = 1, 1, 1, 0.02, 1e-3, 10, 100
# Each fault, with the transforms that meet it.
FAULTS = {
    "value": ("vmap",),
    "lane": ("vmap",),
    "entry": ("vmap",),
    "gradient": ("grad", "jacrev"),
    "gradient entry": ("grad", "jacrev"),
    "tangent": ("jvp", "jacfwd"),
}


def _mixed(x: Tensor) -> Tensor:
    size = x.shape[-1]
    weight = torch.arange(size * size).mul(1.7).sin().view(size, size).to(x.dtype)
    return F.linear(x, weight, weight[0])


OPS: dict[str, Function] = {
    "sin": torch.sin,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "square": torch.square,
    "exp": lambda x: (x / 4).exp(),
    "log1p": lambda x: x.square().log1p(),
    "rsqrt": lambda x: (x * x + 1).rsqrt(),
    "affine": lambda x: 1.5 * x - 0.25,
    "offset": lambda x: 1 + 0.01 * x,
    "gelu": F.gelu,
    "silu": F.silu,
    "softplus": F.softplus,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x - x.logsumexp(-1, keepdim=True) / 2,
    "center": lambda x: x - x.mean(-1, keepdim=True),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "normalize": lambda x: F.normalize(x, dim=-1, eps=1e-4),
    "cumsum": lambda x: x.cumsum(-1),
    "linear": _mixed,
    "gate": lambda x: x * x.flip(-1).cos(),
    "relu": F.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.1),
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(-1, 1),
    "where": lambda x: torch.where(x > 0, x, 0.5 * x),
    "less_max": lambda x: x - x.amax(-1, keepdim=True),
    "maximum": lambda x: torch.maximum(x, x.flip(-1)),
}
ENDINGS: dict[str, Function] = {
    "all": lambda x: x,
    "sum": lambda x: x.sum(-1),
    "mean_square": lambda x: x.square().mean(),
}


@dataclass(frozen=True)
class Program:
    seed: int
    ops: tuple[str, ...]
    ending: str
    example: Tensor
    fault: str
    size: float  # of the fault, relative to what it spoils
    place: int  # how many ops come before it

    def __str__(self) -> str:
        dtype = str(self.example.dtype).removeprefix("torch.")
        return (
            f"seed {self.seed}: {' '.join(self.ops)} {self.ending} of {dtype}"
            f"{list(self.example.shape)} up to {float(self.example.abs().max()):.2g}; "
            f"{self.fault} off by {self.size:.2g} after op {self.place}"
        )

    def function(self, faulty: bool) -> Function:
        """The right one has the same custom Function as its twin, with nothing planted in it."""
        steps = [OPS[name] for name in self.ops]
        steps.insert(self.place, _planted(self.fault if faulty else "", self.size))

        def run(x: Tensor) -> Tensor:
            for step in steps:
                x = step(x)
            return ENDINGS[self.ending](x)

        return run

    def lanes(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        factors = 0.5 + torch.rand(3, *self.example.shape, generator=generator) / 2
        return torch.cat([self.example[None], (self.example * factors).to(self.example.dtype)])


def program(seed: int) -> Program:
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = DTYPES[seed % len(DTYPES)]
    x = rng.choice(SCALES) * torch.randn(rng.choice(SHAPES), generator=generator).double()
    if rng.random() < 0.3:  # on kinks: a zero, a bound of the clamp and a tie
        entries = x.view(-1)
        entries[0], entries[1], entries[-1] = 0, rng.choice([1, entries[1]]), entries[-2]
    ops = tuple(rng.choices(list(OPS), k=rng.randint(2, 5)))
    smallest = {torch.float64: -8, torch.float32: -4}.get(dtype, -2)
    size = rng.choice([-1, 1]) * 10 ** rng.uniform(smallest, 0)
    fault, place = rng.choice(list(FAULTS)), rng.randint(0, len(ops))
    return Program(seed, ops, rng.choice(list(ENDINGS)), x.to(dtype), fault, size, place)


def _planted(fault: str, size: float) -> Function:
    """Twice its input, as an autograd.Function whose rule or derivative has the fault."""

    def spoiled(values: Tensor, when: str, entry_when: str = "none", lanes: int = 0) -> Tensor:
        if fault == entry_when:
            factors = torch.ones(values.shape[lanes:], dtype=torch.float64)
            factors.view(-1)[2] += size
            return (values * factors).to(values.dtype)
        return values * (1 + size) if fault == when else values

    class Planted(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: spoiled(2 * g, "gradient", "gradient entry"))
        jvp = staticmethod(lambda ctx, t: spoiled(2 * t, "tangent"))

        @staticmethod
        def vmap(info, dims, x):
            batch = Planted.apply(x.movedim(dims[0], 0))
            if fault == "lane":
                batch = torch.cat([batch[:-1], batch[-1:].lerp(batch[:1], abs(size))])
            return spoiled(batch, "value", "entry", lanes=1), 0

    return Planted.apply
