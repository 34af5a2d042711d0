"""How long `check` takes on a small op, from a cold start: `python -m benchmarks.check`."""

import time

began = time.perf_counter()


def lap(what: str) -> None:
    global began
    print(f"{time.perf_counter() - began:5.2f} s  {what}")
    began = time.perf_counter()


if __name__ == "__main__":
    import torch

    lap("import torch")
    torch.func.grad(torch.sum)(torch.ones(2))
    lap("the rest of torch's imports, which its first grad makes")

    from vmap_conformance import assert_conforms

    assert_conforms(lambda x, w: (x * w).tanh(), (torch.rand(3, 4), torch.rand(4)))
    lap("import vmap_conformance, and all checks")
