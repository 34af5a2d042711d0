"""The tables of docs/models.md: `python -m benchmarks.models [status|speed|overhead]`.

Contenders take turns within one run, and each figure is the least CPU time of its turns.
"""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from opacus import GradSampleModule
from torch import Tensor
from torch.func import functional_call, grad

import batch_rules
from tests.models.architectures import ARCHITECTURES
from tests.models.workloads import WORKLOADS, verdicts

TURNS = 3


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def race(contenders: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Seconds per call. A contender whose name ends in `rules on` runs within `enabled()`."""
    best = dict.fromkeys(contenders, torch.inf)
    for _ in range(TURNS):
        for name, call in contenders.items():
            with batch_rules.enabled() if name.endswith("rules on") else nullcontext():
                began = time.process_time()
                call()
                best[name] = min(best[name], time.process_time() - began)
    return best


def status() -> None:
    header("Model", "Kind", *WORKLOADS)
    for name, architecture in ARCHITECTURES.items():
        pairs = [[verdict.status for verdict in verdicts(name, w)] for w in WORKLOADS]
        row(name, architecture.kind, *(" → ".join(dict.fromkeys(pair)) for pair in pairs))
    print()
    header("", "pass", "fallback", "raises", "wrong")
    columns = zip(*(verdicts(name, w) for name in ARCHITECTURES for w in WORKLOADS))
    for side, column in zip(["stock torch", "batch_rules"], columns):
        passed, *rest = (
            sum(verdict.status == each for verdict in column)
            for each in ("pass", "fallback", "raises", "wrong")
        )
        row(side, f"{passed} of {len(column)} ({passed / len(column):.0%})", *rest)


class Classifier:
    """A BERT of 4 layers and width 256, with a batch of which three quarters are padded."""

    def __init__(self, samples: int, length: int, vocabulary: int = 2000) -> None:
        torch.manual_seed(0)
        config = transformers.BertConfig(
            vocab_size=vocabulary,
            hidden_size=256,
            num_hidden_layers=4,
            num_attention_heads=4,
            intermediate_size=1024,
            max_position_embeddings=length,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.model = transformers.BertForSequenceClassification(config).train()
        self.params = {name: p.detach() for name, p in self.model.named_parameters()}
        lengths = torch.randint(length // 2, length, (samples, 1))
        lengths[::4] = length
        self.mask = (torch.arange(length) < lengths).long()
        self.ids = torch.randint(1, vocabulary, (samples, length)) * self.mask
        self.labels = torch.randint(2, (samples,))

    def loss(self, params: Any, ids: Tensor, label: Tensor, mask: Tensor | None = None) -> Tensor:
        inputs = ids[None], None if mask is None else mask[None]
        return F.cross_entropy(functional_call(self.model, params, inputs).logits[0], label)

    def vectorised(self) -> list[Tensor]:
        mapped = batch_rules.vmap(grad(self.loss), (None, 0, 0, 0))
        return list(mapped(self.params, self.ids, self.labels, self.mask).values())

    def looped(self) -> list[Tensor]:
        params = dict(self.model.named_parameters())
        samples = zip(self.ids, self.labels, self.mask)
        rows = [torch.autograd.grad(self.loss(params, *x), list(params.values())) for x in samples]
        return [torch.stack(column) for column in zip(*rows)]

    def by_opacus(self, hooked: GradSampleModule) -> list[Tensor]:
        hooked.zero_grad(set_to_none=True)
        # Opacus needs a batch dim on the input of every layer.
        positions = torch.arange(self.ids.shape[1]).expand_as(self.ids)
        logits = hooked(self.ids, self.mask, torch.zeros_like(self.ids), positions).logits
        F.cross_entropy(logits, self.labels, reduction="sum").backward()
        return [p.grad_sample for p in hooked.parameters()]


def speed() -> None:
    header("Samples", "Tokens", "`batch_rules.vmap`", "loop", "Opacus")
    for samples, length in [(16, 16), (16, 64)]:
        ours, theirs = Classifier(samples, length), Classifier(samples, length)
        hooked = GradSampleModule(theirs.model, loss_reduction="sum")
        contenders = {"ours": ours.vectorised, "loop": ours.looped}
        contenders["opacus"] = partial(theirs.by_opacus, hooked)
        want = ours.looped()
        for name in ("ours", "opacus"):
            torch.testing.assert_close(contenders[name](), want, rtol=1e-3, atol=1e-4)
        del want
        times = race(contenders)
        ratios = (f"{times[name] / times['ours']:.2f}" for name in ("loop", "opacus"))
        row(samples, length, f"{times['ours'] * 1e3:.0f} ms", *ratios)


def overhead() -> None:
    header("Function", "Baseline", "Its time", "`batch_rules.vmap`", "within `enabled()`")

    def compare(name: str, baseline: str, theirs: Callable, ours: Callable) -> None:
        times = race({baseline: theirs, "ours": ours, "ours, rules on": ours})
        ratios = (f"{times[key] / times[baseline]:.2f}" for key in ("ours", "ours, rules on"))
        row(name, baseline, f"{times[baseline] * 1e3:.0f} ms", *ratios)

    bert = Classifier(samples=8, length=32)
    calls = (
        partial(vmap(grad(bert.loss), (None, 0, 0)), bert.params, bert.ids, bert.labels)
        for vmap in (torch.vmap, batch_rules.vmap)
    )
    compare("that BERT, 8 samples of 32 tokens, no mask", "`torch.vmap`, rules on", *calls)

    def eight_branches(x: Tensor) -> Tensor:
        for i in range(8):
            x = x + 0.001 if x[i] > 0 else x * 1.01
        return x

    def late_branches(x: Tensor) -> Tensor:
        y = (x @ weight @ weight @ weight).tanh()
        return y * y[0, 0].item()

    small, large, weight = (
        torch.randn(4000, 8),
        torch.randn(64, 64, 256),
        torch.randn(256, 256) / 16,
    )
    for name, fn, x in [
        ("`item()`, all 4,000 lanes differ", lambda x: x * x[0].item(), small),
        ("a boolean mask, 4,000 lanes", lambda x: x[x > 0].sum(), small),
        ("8 branches, 256 paths, 4,000 lanes", eight_branches, small),
        ("large products, then all 64 lanes differ", late_branches, large),
    ]:
        compare(name, "loop", partial(looped, fn, x), partial(batch_rules.vmap(fn), x))


def looped(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.stack([fn(x[i]) for i in range(len(x))])


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    parts = {"status": status, "speed": speed, "overhead": overhead}
    for part in sys.argv[1:] or parts:
        parts[part]()
        print()
