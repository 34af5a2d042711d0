"""`grid_sample`."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.func import grad, jvp, vjp
from torch.testing import assert_close

import batch_rules
from tests.batch_rules.helpers import rand, uniform
from vmap_conformance._torch.batch_rules_hooks import noting_rules_reached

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


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_infinite_pixel_does_not_reach_a_point_outside_the_image(mode):
    image, outside = torch.full((1, 1, 2, 2), torch.inf), torch.full((1, 1, 1, 2), -5.0)

    def sample(grid):
        return F.grid_sample(image, grid, mode, align_corners=False)

    assert_close(torch.func.jvp(sample, (outside,), (outside,)), (torch.zeros(1, 1, 1, 1),) * 2)


def test_a_coordinate_that_overflows_in_pixels_is_left_to_torch():
    image, grid = rand(1, 1, 5, 5).half(), torch.full((1, 1, 1, 2), 6e4).half()

    def tangent():
        return jvp(lambda x: F.grid_sample(x, grid, align_corners=True), (image,), (image,))[1]

    # A release whose kernel has no forward mode raises.
    with noting_rules_reached() as taken, suppress(NotImplementedError):
        tangent()
    assert "aten::grid_sampler" not in taken


def test_bicubic_forward_mode_in_bfloat16_has_the_kernels_value():
    image, grid = uniform(1, 2, 4, 5).bfloat16(), (2 * uniform(1, 6, 6, 2) - 1).bfloat16()

    def sample(image):
        return F.grid_sample(image, grid, "bicubic", "border", align_corners=False)

    value, tangent = jvp(sample, (image,), (image,))
    assert torch.equal(value, sample(image)) and tangent.dtype is torch.bfloat16


def test_forward_mode_alone_is_left_to_a_torch_that_has_it():
    image, grid = rand(1, 2, 4, 5), rand(1, 3, 3, 2)

    def tangent():
        return jvp(lambda g: F.grid_sample(image, g, align_corners=False), (grid,), (grid,))[1]

    with noting_rules_reached() as taken:
        got = tangent()
    try:
        with batch_rules.enabled(exclude="aten::*"):
            assert torch.equal(got, tangent()) and not taken
    except NotImplementedError:
        assert "aten::grid_sampler" in taken
