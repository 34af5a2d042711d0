from vmap_conformance.results.options import Options
from vmap_conformance.runner.session import Session


def test_an_opinfo_that_cannot_draw_all_its_samples_as_integers_is_untested_in_them():
    result = Session(Options(dtype="int64")).result("bmm.triton_optimized", "vmap")
    assert (result.status, result.reason) == ("untested", "other-dtypes-only")
