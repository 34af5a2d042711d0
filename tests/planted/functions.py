"""Functions of one tensor with a fault planted in their vmap rule or their derivative."""

import torch


def rand(*shape, dtype=torch.float64):
    """Between 0.5 and 1.5, and the same in every run."""
    generator = torch.Generator().manual_seed(len(shape))
    return (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.5).to(dtype)


def tensor(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype)


def pointwise(forward, slope=None, rule=None, forward_slope=None):
    """`slope` gives the derivative in both modes, unless forward mode has one of its own."""

    class Planted(torch.autograd.Function):
        generate_vmap_rule = rule is None

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    Planted.forward = staticmethod(lambda x: forward(x))  # torch reads its signature
    if slope:
        Planted.backward = staticmethod(lambda ctx, g: g * slope(*ctx.saved_tensors))
        Planted.jvp = staticmethod(lambda ctx, t: t * (forward_slope or slope)(*ctx.saved_tensors))
    if rule:
        Planted.vmap = staticmethod(lambda info, dims, x: (rule(x.movedim(dims[0], 0)), 0))
    return Planted.apply


def batched_as(forward, rule):
    """`rule` gets the batch with its lanes in front."""
    return pointwise(forward, rule=rule)


reverses_lanes = pointwise(lambda x: x.clone(), torch.ones_like, lambda batch: batch.flip(0))
right_cube = pointwise(lambda x: x**3, lambda x: 3 * x**2)
wrong_cube = pointwise(lambda x: x**3, lambda x: 2 * x**2)
