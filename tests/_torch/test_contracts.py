"""What the harness assumes of torch's private API and messages."""

import pytest
import torch
from torch.func import grad, jvp, vmap

from vmap_conformance._torch import autograd, custom_ops, dispatch, hooks, opinfo_db, schemas
from vmap_conformance._torch.fallbacks import watching_fallbacks
from vmap_conformance._torch.private import private
from vmap_conformance.errors import HarnessError
from vmap_conformance.judge.refusals import refusal_code

X = torch.rand(2, 3)


def test_a_name_that_moved_is_one_line():
    with pytest.raises(HarnessError, match=r"^torch \S+ lacks torch._C.gone, which [^\n]*$"):
        private("torch._C", "gone")


@pytest.mark.parametrize("histc", [torch.histc, torch.ops.aten.histc.default])
def test_fallbacks_are_seen_every_time_by_either_route(histc):
    with watching_fallbacks() as take:
        for _ in range(2):
            vmap(histc)(X)
            assert take() == {"aten::histc"}
        assert take() == set()


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda: vmap(torch.nonzero)(X), "data-dependent"),
        (lambda: vmap(lambda x: x * x[0].item())(X), "data-dependent"),
        (lambda: vmap(torch.rand_like)(X), "randomness"),
        (lambda: vmap(lambda x: torch.equal(x, x))(X), "no-rule"),
        (lambda: vmap(lambda x: 1)(X), "non-tensor-output"),
        (lambda: jvp(torch.pdist, (X,), (X,)), "no-forward-ad"),
        (lambda: grad(lambda x: torch.igamma(x, X).sum())(X), "no-derivative"),
        (lambda: vmap(torch.mm)(X, X), None),
    ],
)
def test_refusals(call, code):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    assert refusal_code(caught.value) == code


def test_opinfos_draw_afresh_and_can_be_kept_from_reseeding():
    (dropout,) = (i for i in opinfo_db.torch_opinfos() if i.full_name == "nn.functional.dropout")
    first, second = (
        next(opinfo_db.draw_samples(dropout, "cpu", torch.float64, False)) for _ in "ab"
    )
    assert not torch.equal(first.input, second.input)
    ones = torch.ones(100)
    with opinfo_db.without_reseeding():
        assert not torch.equal(dropout.op(ones), dropout.op(ones))
    assert torch.equal(dropout.op(ones), dropout.op(ones))


def test_a_gradcheck_wrapper_is_kept_unless_it_only_reseeds():
    infos = {info.full_name: info for info in opinfo_db.torch_opinfos()}
    assert opinfo_db.gradcheck_wrapper(infos["nn.functional.alpha_dropout"]) is None
    assert opinfo_db.gradcheck_wrapper(infos["linalg.eigh"]) is not None


def test_custom_ops_can_be_told_and_traced_to_their_rules():
    @torch.library.custom_op("conformance_tests::contract", mutates_args=())
    def op(x: torch.Tensor, axis: int) -> torch.Tensor:
        return x.clone()

    op.register_autograd(backward := lambda ctx, g: (g, None))
    op.register_vmap(rule := lambda info, dims, x, axis: (x, dims[0]))
    x = X.clone().requires_grad_()
    assert autograd.passes_through_custom_op([op(x, 0).sin()])
    assert not autograd.passes_through_custom_op([x.sin()])
    name = custom_ops.operator_name(torch.ops.conformance_tests.contract.default)
    assert custom_ops.definition_of(name) == (__name__, rule, backward)
    assert list(schemas.schema_arguments(op)) == [[("x", False, None), ("axis", False, None)]]
    assert any(("dtype", True, None) in schema for schema in schemas.schema_arguments("cumsum"))


def test_autograd_state():
    class Peek(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + autograd.is_inside_custom_function())

    with torch.no_grad():
        assert not autograd.is_inside_custom_function()
    assert Peek.apply(torch.zeros(())) == 1
    assert autograd.write_count(X.clone().add_(1)) == 1


def test_transforms_can_be_intercepted():
    seen = []

    def around(carry_on, call):
        is_vmap = call.kind == "vmap"
        seen.append(
            (call.size, call.in_dims, call.out_dims_of(carry_on())) if is_vmap else call.kind
        )
        return carry_on()

    with hooks.intercepting(around):
        vmap(torch.aminmax, 1)(X)
        grad(torch.sum)(X), jvp(torch.sum, (X,), (X,)), torch.func.vjp(torch.sum, X)
    assert seen == [(3, [1], [0, 0]), "grad", "jvp", "vjp"]


def test_batching_support():
    vmap(torch.sin)(X)
    names = ["aten::sin", "aten::matmul", "aten::histc", "aten::sin.out"]
    assert set(names) <= set(dispatch.aten_overloads())
    assert [*map(dispatch.batching_support, names)] == [
        "rule",
        "decomposition",
        "fallback",
        "nothing",
    ]
