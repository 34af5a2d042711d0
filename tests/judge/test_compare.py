import pytest
import torch

from vmap_conformance.judge.compare import difference, tolerance_for

ONE = torch.ones(2, dtype=torch.float64)
TIGHT = tolerance_for(torch.float64)


@pytest.mark.parametrize(
    ("got", "want", "kind"),
    [
        ([ONE], (ONE,), "structure"),
        (ONE[None], ONE, "shape"),
        (ONE.float(), ONE, "dtype"),
        (ONE + 1e-8, ONE, "values"),
        (ONE * torch.inf, ONE, "values"),
        (ONE * 1j, ONE * -1j, "values"),
        (torch.tensor(2**60 + 1), torch.tensor(2**60), "values"),
        (ONE * torch.nan, ONE, "nan"),
    ],
)
def test_differences(got, want, kind):
    assert difference(got, want, TIGHT).kind == kind


@pytest.mark.parametrize("value", [ONE + 1e-13, ONE * torch.nan, ONE * torch.inf, ONE[:0]])
def test_agreement(value):
    assert difference(value, value.round(), TIGHT) is None
