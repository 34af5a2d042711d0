"""`grid_sample`."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.func import grad, jvp, vjp
from torch.testing import assert_close

from tests.batch_rules.helpers import rand, uniform

pytestmark = pytest.mark.usefixtures("rules")


def test_grid_sample_has_forward_mode_and_keeps_its_values():
    image, grid = uniform(1, 2, 4, 5), 3 * uniform(1, 3, 3, 2) - 1.5

    def sample(grid):
        return F.grid_sample(image, grid, "bicubic", "reflection", align_corners=False)

    torch.testing.assert_close(jvp(sample, (grid,), (grid,))[0], sample(grid))


def test_the_gradient_on_an_image_border_is_the_kernels():
    def sample(grid):
        return F.grid_sample(rand(1, 1, 3, 3), grid, "bilinear", "border", True).sum()

    grid = tensor([[[[1.0, -1.0], [0.3, 1.0]]]]).double()
    assert_close(vjp(grad(sample), grid)[0], grad(sample)(grid))
