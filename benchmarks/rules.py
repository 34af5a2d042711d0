"""The speed of batch_rules: `python -m benchmarks.rules [ops|models|dispatch|status]`.

Contenders take turns within one run, and each figure is the best of its turns.
"""

import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.func import grad, vmap

import batch_rules
from benchmarks.rule_cases import CASES
from tests.batch_rules.zoo import MODELS, USES, Problem, status
from vmap_conformance.transforms import forms

TURNS = 3


def race(**contenders: Callable[[], Any]) -> dict[str, float]:
    """Seconds per call. `rules` runs with them on; one that raises is left out."""
    best: dict[str, float] = {}
    for _ in range(TURNS):
        for name, call in contenders.items():
            with (
                batch_rules.enabled() if name == "rules" else nullcontext(),
                suppress(RuntimeError),
            ):
                times, deadline = [], time.perf_counter() + 0.03
                while len(times) < 2 or time.perf_counter() < deadline:
                    began = time.perf_counter()
                    call()
                    times.append(time.perf_counter() - began)
                best[name] = min(best.get(name, times[0]), *times)
    return best


def ops() -> None:
    print("| op | lanes | rules | stock vmap | loop | by hand |\n|---|---|---|---|---|---|")
    for name, (lane, by_hand, draw) in CASES.items():
        for lanes in (8, 64, 512):
            args = draw(lanes)
            mapped = partial(vmap(lane), *args)
            looped = partial(forms.loop(lane, [0] * len(args), copy=False), *args)
            times = race(rules=mapped, stock=mapped, loop=looped, hand=partial(by_hand, *args))
            ratios = [
                times.get(key, torch.nan) / times["rules"] for key in ("stock", "loop", "hand")
            ]
            cells = [name, lanes, f"{times['rules'] * 1e6:.0f} µs", *(f"{r:.2f}" for r in ratios)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def models() -> None:
    """Per-sample gradients at 256 lanes, of the models for which stock vmap is not enough."""
    gains = []
    for name in (name for name in MODELS if status(name, "per-sample gradients") != "pass"):
        problem = Problem(MODELS[name], lanes=256, dtype=torch.float32)
        in_dims, args = problem.over_samples()
        mapped = partial(vmap(grad(problem.loss, problem.argnums), in_dims), *args)
        plain = forms.autograd_jacobian(problem.loss, problem.argnums)
        times = race(rules=mapped, stock=mapped, loop=partial(forms.loop(plain, in_dims), *args))
        rival = min(("stock", "loop"), key=lambda key: times.get(key, torch.inf))
        gains.append(times[rival] / times["rules"])
        print(f"{name}: {gains[-1]:.1f} times as fast as {rival}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(gains):.1f}, least {min(gains):.1f}")


def dispatch() -> None:
    """A trivial op with a Python rule, beyond a like op with a C++ one."""

    def repeated(op: Callable[[torch.Tensor], Any]) -> Callable[[], Any]:
        return partial(vmap(lambda x: [op(x) for _ in range(100)][-1]), torch.rand(2, 2, 2))

    for kind, op, like in [
        ("batches", torch.special.airy_ai, torch.special.bessel_j0),
        ("wraps", torch.triu, torch.triu),
    ]:
        times = race(rules=repeated(op), stock=repeated(like))
        print(f"{kind}: {(times['rules'] - times['stock']) * 1e4:.0f} µs")


def status_of_models() -> None:
    for name, context in {"stock": nullcontext, "rules": batch_rules.enabled}.items():
        with context():
            counts = Counter(status(model, use) for model in MODELS for use in USES)
        print(f"{name}: {counts['pass'] / counts.total():.0%} of {counts.total()}; {dict(counts)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # warning is not its work
    parts = {"ops": ops, "models": models, "dispatch": dispatch, "status": status_of_models}
    for part in sys.argv[1:] or parts:
        parts[part]()
