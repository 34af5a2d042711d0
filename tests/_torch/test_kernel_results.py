import torch

from vmap_conformance._torch.kernel_results import KernelResults


def test_a_zero_tangent_can_be_scaled_while_kernels_are_watched():
    zero = torch._efficientzerotensor(3)
    with KernelResults(lambda *_: None):
        scaled = torch.ops.aten.mul.Scalar(zero, 2.5)
    assert torch.equal(scaled.clone(), torch.zeros(3))
