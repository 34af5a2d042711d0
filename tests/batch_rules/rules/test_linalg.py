"""Linear algebra."""

import pytest
import torch
from torch.func import jacfwd

import batch_rules
from tests.batch_rules.helpers import rand
from vmap_conformance.transforms.forms import loop

pytestmark = pytest.mark.usefixtures("rules")


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize(
    "shapes", [((3, 3, 3), (3, 3)), ((2, 5, 3), (2, 5)), ((4, 2), (4,)), ((4, 4, 3), (4, 5))]
)
def test_lstsq_of_vectors_or_a_shared_matrix(shapes, in_dims):
    def lstsq(a, b):
        return torch.linalg.lstsq(a, b, driver="gels")[:2]

    torch.manual_seed(0)
    batches = [torch.rand(3, *shape).double() for shape in shapes]
    args = [x[0] if dim is None else x for x, dim in zip(batches, in_dims)]
    with batch_rules.enabled():
        got = torch.vmap(lstsq, in_dims)(*args)
    torch.testing.assert_close(got, loop(lstsq, in_dims)(*args))


def test_modes_agree_on_the_triangle_that_a_solve_ignores():
    def solve(A):
        return torch.triangular_solve(rand(3, 2), A)[0]

    assert not jacfwd(solve)(rand(3, 3))[..., 2, 0].any()
