"""Ops of torch's that are right, on samples that are hard for the judge."""

import pytest

from vmap_conformance.results.options import Options
from vmap_conformance.results.target import Target, installed_torch, minor_version
from vmap_conformance.runner.session import Session


@pytest.fixture(scope="module")
def session():
    return Session(Options())


@pytest.mark.parametrize(
    ("op", "check", "dtype", "rules"),
    [
        # A label lies on a jump, which a rerun in half precision often fails to cross.
        ("nn.functional.hinge_embedding_loss", "grad", "float16", False),
        # Plain autograd is wrong, and finite differences show it in only one entry of two.
        ("nn.functional.batch_norm", "jvp_jvp_jvp", "float64", True),
        # Plain autograd is wrong, by less than the first finite differences resolve.
        ("nn.functional.instance_norm", "jvp_jvp_jvp", "float32", True),
        ("_batch_norm_with_update", "jvp_jvp_jvp", "bfloat16", True),
        # Plain autograd is wrong on a rescaled sample too.
        ("as_strided_scatter", "grad", "float16", True),
        # Operands meet by chance.
        ("nextafter", "grad", "bfloat16", False),
        # Dropout gives few distinct values, which the two sides round differently.
        ("nn.functional.multi_head_attention_forward", "vmap_random", "bfloat16", False),
        # The kernel adds a thousand terms in half precision, to its tangent as to its value.
        ("_unsafe_masked_index_put_accumulate", "jvp", "bfloat16", False),
        # Operands of one shape meet in one entry, where the op has a kink.
        ("clamp_max", "grad", "bfloat16", False),
        # Plain autograd is NaN, where the true derivative is 0 or has lost most of its digits.
        ("float_power", "backward_vmap_grad", "bfloat16", True),
        ("float_power", "backward_vmap_grad", "float16", True),
        ("masked.var", "backward_vmap_grad", "bfloat16", True),
        # An imaginary part is only what rounding has left.
        ("masked.var", "vmap_jvp", "complex128", False),
        # Plain forward mode is wrong, in some entries by little more than rounding.
        ("cholesky_inverse", "vmap_jvp", "float32", True),
        # The usual step spans many turns of the phase.
        ("logsumexp", "jvp_jvp_jvp", "complex128", False),
        # A mutation repeats an index.
        ("nn.functional.max_unpool1d.grad", "jacrev", "float64", False),
    ],
)
def test_no_false_alarm(session, op, check, dtype, rules):
    target = Target(minor_version(installed_torch()), "cpu", dtype, rules)
    result = session.result(op, check, target)
    assert result.status in ("pass", "fallback") and result.cases
