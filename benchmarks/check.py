"""What `check` and `audit --verify` cost: `python -m benchmarks.check`.

Each workload has a process of its own, so that its peak memory is its own. CPU seconds count from
after the imports, and include the forked children.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from vmap_conformance import audit, check


def small_op() -> Callable[[], object]:
    return partial(check, lambda x, w: (x * w).tanh(), (torch.rand(3, 4), torch.rand(4)))


def ten_million_parameters() -> Callable[[], object]:
    layers = nn.Linear(2048, 2400), nn.ReLU(), nn.Linear(2400, 2048), nn.Linear(2048, 100)
    return partial(check, nn.Sequential(*layers), (torch.randn(2048),), checks="vmap,vmap_grad")


def a_million_elements() -> Callable[[], object]:
    return partial(check, lambda x: (2 * x).tanh().softmax(-1), (torch.randn(1000, 1000),))


def tiny_bert() -> Callable[[], object]:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100}
    config = BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    tokens, mask = torch.randint(1, 100, (1, 8)), torch.tensor([[1] * 6 + [0] * 2])
    return partial(check, BertModel(config).eval(), (tokens,), {"attention_mask": mask})


def training() -> Callable[[], object]:
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))
    state = {name: tensor.detach() for name, tensor in model.named_parameters()}

    def loss(state: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        return functional_call(model, state, (x,)).logsumexp(0)

    def run() -> None:
        for _ in range(1000):
            vmap(grad(loss), (None, 0))(state, torch.randn(32, 64))

    return run


def training_audited() -> Callable[[], object]:
    return audit(verify=True)(training())


WORKLOADS = {
    each.__name__: each
    for each in (
        *(small_op, ten_million_parameters, a_million_elements, tiny_bert),
        *(training, training_audited),
    )
}


def measure(name: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    check(torch.neg, torch.ones(2), checks="grad")  # the first call imports for seconds
    run = WORKLOADS[name]()
    began = sum(os.times()[:4])
    run()
    seconds = sum(os.times()[:4]) - began
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(each).ru_maxrss for each in processes) / 2**20
    print(f"{seconds:5.1f} CPU s  {peak:4.2f} GB  {name}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        measure(name)
    for name in () if sys.argv[1:] else WORKLOADS:
        if name == "tiny_bert" and not find_spec("transformers"):
            print("tiny_bert needs transformers")
        else:
            subprocess.run([sys.executable, "-m", "benchmarks.check", name], check=True)
