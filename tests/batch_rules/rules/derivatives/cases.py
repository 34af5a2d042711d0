"""Calls whose derivatives torch gets wrong somewhere. Each is smooth in its tensor arguments."""

import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.func import functional_call

aten = torch.ops.aten
_generator = torch.Generator().manual_seed(0)


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=_generator)


def crandn(*shape):
    return randn(*shape, dtype=torch.complex128)


def values(*entries):
    return torch.tensor(entries, dtype=torch.float64)


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def regular(size, draw=randn):
    return draw(size, size) / 2 + 2 * eye(size)


def of_rank(rank, size, draw=randn):
    return draw(size, rank) @ draw(rank, size) / size


def module(layer):
    return lambda x, weight, bias: functional_call(layer, {"weight": weight, "bias": bias}, x)


def batch_norm_with_update(x, weight, bias):
    running = x.new_zeros(2), x.new_ones(2)
    return aten._batch_norm_with_update(x, weight, bias, *running, 0.1, 1e-5)[0]


def projectors(decompose):
    """They do not depend on the sign or the phase of the eigenvectors."""

    def function(A):
        eigenvalues, vectors = decompose(A)
        return (vectors * eigenvalues.sin()) @ vectors.mH

    return function


def scatter(reduce, index, **options):
    return lambda x, src: x.scatter_reduce(0, torch.tensor(index), src, reduce, **options)


def tied_with_excluded(src):
    """The maximum happens to equal the entry that it replaces, at the point of the derivative."""
    return values(0, 0).scatter_reduce(0, torch.tensor([0, 0]), src, "amax", include_self=False)


_AFFINE = randn(2), randn(2)
_MASKED_ROW = values([0, -torch.inf], [-torch.inf, -torch.inf])
_INDEX = [0, 2, 0, 0, 2, 0]
_SPREAD = values([3, 0, 0, 0], [0, 2, 0, 0], [0, 0, 0.5, 0])
_KEPT = torch.ones(3, 3, dtype=torch.bool).tril(-1)

CASES = {
    "layer_norm": (module(nn.LayerNorm(3)), randn(2, 3), randn(3), randn(3)),
    "layer_norm_bias_only": (lambda x, b: F.layer_norm(x, (3,), None, b), randn(2, 3), randn(3)),
    "native_layer_norm": (
        lambda x, w: torch.native_layer_norm(x, (2, 3), w, None, 0.5)[0],
        *(randn(1, 2, 3), randn(2, 3)),
    ),
    "batch_norm": (module(nn.BatchNorm1d(2, track_running_stats=False)), randn(4, 2), *_AFFINE),
    "batch_norm_with_update": (batch_norm_with_update, randn(4, 2), *_AFFINE),
    "batch_norm_without_statistics": (
        lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)[0],
        randn(4, 2),
    ),
    "batch_norm_bias_only": (
        lambda x, bias: F.batch_norm(x, None, None, bias=bias, training=True),
        *(randn(4, 2), randn(2)),
    ),
    "instance_norm": (module(nn.InstanceNorm1d(2, affine=True)), randn(2, 2, 4), *_AFFINE),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), randn(2, 3), randn(2, 1)),
    "weight_norm_middle": (lambda v, g: torch._weight_norm(v, g, 1), randn(2, 2, 2), randn(2, 1)),
    "det": (linalg.det, regular(5) / 2),
    "det_nearly_singular": (torch.det, of_rank(3, 4) + 1e-7 * eye(4)),
    "det_identity": (torch.det, eye(4)),
    "det_singular": (lambda A: A.det(), values([0, 0], [1, 2])),
    "det_ranks": (torch.det, torch.stack([of_rank(rank, 5) for rank in range(6)])),
    "det_complex": (torch.det, torch.stack([of_rank(rank, 4, crandn) for rank in (2, 3, 4)])),
    "det_complex_small": (torch.det, of_rank(2, 3, crandn)),
    "slogdet": (lambda A: linalg.slogdet(A).logabsdet, -regular(3)),
    "slogdet_complex": (lambda A: sum(A.slogdet()), regular(3, crandn)),
    "logdet": (torch.logdet, regular(3)),
    "solve": (linalg.solve, regular(3), randn(3)),
    "solve_right": (
        lambda A, B: linalg.solve_ex(A, B, left=False).result,
        *(regular(3, crandn), crandn(2, 3)),
    ),
    "tensorsolve": (linalg.tensorsolve, regular(4).reshape(2, 2, 4), randn(2, 2)),
    "cholesky_inverse": (torch.cholesky_inverse, regular(3)),
    "cholesky_inverse_upper": (lambda U: U.cholesky_inverse(upper=True), regular(3)),
    "triangular_solve": (lambda b, A: b.triangular_solve(A)[0], randn(2, 3, 1), regular(3)),
    "householder_product": (linalg.householder_product, randn(4, 3) / 2, values(1, 0, 0.5)),
    "householder_singular": (torch.orgqr, eye(3), values(1, 1)),
    "householder_complex": (linalg.householder_product, crandn(3, 2) / 2, crandn(2) / 2),
    "ormqr": (torch.ormqr, eye(3), values(1, 0.5, 0), randn(3, 2)),
    "ormqr_right": (
        lambda *args: torch.ormqr(*args, left=False, transpose=True),
        *(crandn(3, 2) / 2, crandn(2) / 2, crandn(2, 3) / 2),
    ),
    "eigh": (
        projectors(lambda A: linalg.eigh(A + A.mT)),
        randn(3, 3) / 4 + values(0, 1, 2).diag(),
    ),
    "eigvalsh": (lambda A: linalg.eigvalsh(A + A.mT), values(0, 1, 2).diag()),
    "eig": (projectors(linalg.eig), values([0, -1, 0], [1, 0, 0.5], [0, 0, 2])),
    "eigvals": (lambda A: linalg.eigvals(A).sin().sum(), values([0, -1], [1, 0])),
    "nuclear_norm": (lambda A: linalg.norm(A, "nuc"), eye(3)),
    "nuclear_norm_op": (lambda A: aten.nuclear_norm(A) * aten.nuclear_norm(A, [0, 1]) / 9, eye(3)),
    "nuclear_norm_wide": (lambda A: torch.norm(A, "nuc", (2, 0), True), crandn(3, 2, 2)),
    "pinv_cut_off": (lambda A: linalg.pinv(A, rtol=0.5), _SPREAD + randn(3, 4) / 9),
    "pinv_ranks": (
        lambda A: linalg.pinv(A, atol=values(0, 1, 2.5, 9)),
        crandn(4, 3) / 20 + _SPREAD.mT,
    ),
    "pinverse": (lambda A: A.pinverse(0.5), _SPREAD),
    "cumprod": (lambda x: x.cumprod(1), values([1, 0, 2, 0, 1], [1e-9, 2, -1, 0.5, 1])),
    "cumprod_without_zeros": (lambda x: x.cumprod(0), values(1, 0.01, -2)),
    "cumprod_in_place": (lambda x: x.clone().cumprod_(0), values(1, 0, 2)),
    "prod": (lambda x: x.prod(1), values([1, 0, 2], [0, 0, 0], [1, 2, -1])),
    "vander": (linalg.vander, values(0, 1, -0.5, 0.3)),
    "logcumsumexp": (lambda x: x.logcumsumexp(0)[:2], randn(4, 2)),
    "logcumsumexp_spread": (lambda x: x.logcumsumexp(0), values(-900, -899, 0, 40, 39)),
    "logcumsumexp_masked": (
        lambda x: (x + values(-torch.inf, 0, -torch.inf, 0)).logcumsumexp(0)[1:],
        randn(4),
    ),
    "logcumsumexp_complex": (lambda x: x.logcumsumexp(0), crandn(3) / 2),
    "logaddexp": (torch.logaddexp, values(-400, 1, 0), values(500, 1, -2)),
    "logaddexp2": (torch.logaddexp2, values(-900, 1, 0), values(500)),
    "logaddexp_masked": (
        lambda x: torch.logaddexp(*x.masked_fill(_MASKED_ROW.isinf(), -torch.inf).mT)[0],
        randn(2, 2),
    ),
    "scatter_prod": (scatter("prod", _INDEX), values(2, 3, 0), values(1, 0, 0, 2, 1, 0)),
    "scatter_prod_excluding": (scatter("prod", _INDEX, include_self=False), randn(3), randn(7)),
    "scatter_prod_small_index": (
        lambda x, src: x.scatter_reduce(1, torch.tensor([[1]]), src, "prod"),
        *(randn(3, 2), values([0, 1], [2, 0], [3, 4])),
    ),
    "scatter_prod_in_place": (
        lambda src: src.new_ones(3).scatter_reduce_(0, torch.tensor(_INDEX), src, "prod"),
        randn(6),
    ),
    "scatter_amin_larger_src": (scatter("amin", [0]), values(2, 3), values(1, 1)),
    "scatter_amax_excluding": (tied_with_excluded, values(0, -1)),
    "as_strided_scatter": (lambda x, y: x.as_strided_scatter(y, (2,), (2,), 1), randn(5), randn(2)),
    "var": (lambda x: x.var(dim=(), correction=0), randn(2, 3)),
    "var_biased": (lambda x: x.var((), False), randn(2, 3)),
    "var_mean": (lambda x: sum(torch.var_mean(x, (), False)), randn(2, 3)),
    "std": (lambda x: x.std(), randn(4)),
    "std_mean": (lambda x: sum(torch.std_mean(x, dim=(), correction=1.3)), randn(2, 3)),
    "std_of_one": (lambda x: x.std(1, unbiased=False) + x[:, 0], randn(2, 1)),
    "masked_var": (
        lambda x: torch.masked.var(x, 1, correction=0, mask=_KEPT)[1:],
        randn(3, 3),
    ),
    "masked_std": (
        lambda x: torch.masked.std(x, 1, correction=0, mask=_KEPT)[1:],
        randn(3, 3) + values(0, 3, 6),
    ),
    "pow": (lambda x, y: x**y, values(2, 1.5, 0.7, 1), values(0, 1, 2, 0.5)),
    "pow_features": (lambda x: x[:, None] ** torch.arange(6), values(0, -1, 0.5)),
    "pow_of_negative": (lambda x: x ** values(2, 3, -1), values(-1, -0.5, -2)),
    "pow_of_zero": (lambda y: values(0, 2) ** y + 0**y, values(1.5, 1)),
    "pow_in_place": (lambda x, y: x.clone().pow_(y), values(2), values(0)),
    "pow_complex": (lambda x, y: x**y + 2j**x + x**1j, values(1.5, 2), crandn(2)),
    "float_power": (torch.float_power, values(2, 3), values(0, 1)),
    "float_power_of_zero": (lambda y: torch.float_power(0, y) + y, values(1.5, 1)),
    "float_power_in_place": (lambda x, y: x.clone().float_power_(y), values(2, 3), values(0, 1)),
    "sinc": (torch.sinc, values(0, 1e-3, 0.149, -0.151, 2)),
    "logit": (lambda x: x.logit(0.2), values(0, 0.4, 1)),
    "special_sinc": (torch.special.sinc, values(0, 1e-3, 2)),
    "special_logit": (lambda x: torch.special.logit(x, 0.2), values(0, 0.4, 1)),
    "polar": (torch.polar, values(0, -1, 1), randn(3)),
    "shrink": (lambda x: F.hardshrink(x, 0) + F.softshrink(x, 0), values(0, 1)),
    "cosine_similarity": (
        lambda x, y: F.cosine_similarity(x, y, eps=0.5),
        *(values([0.1, 0.2], [0, 0], [1, 2]), values([1, -1])),
    ),
    "vector_norm": (lambda x: F.normalize(x) + linalg.norm(x), randn(2, 3)),
    "safe_softmax": (lambda x: aten._safe_softmax(x + _MASKED_ROW.repeat(1, 2), 1), randn(2, 4)),
    "mse_loss": (F.mse_loss, randn(3), randn(3)),
    "mse_loss_by_input": (lambda x: F.mse_loss(x, values(1, 2), reduction="sum"), randn(2)),
    "cross_entropy": (lambda x: F.binary_cross_entropy(x, values(1, 0.3)), values(0.5, 0.6)),
    "cross_entropy_saturated": (
        lambda target: F.binary_cross_entropy(values(0, 1, 0.3), target) / 50,
        values(0.5, 0.4, 0.6),
    ),
    "poisson_nll_loss": (
        lambda *args: F.poisson_nll_loss(*args, full=True),
        randn(2),
        values(0, 3),
    ),
    "antialias": (
        lambda x: F.interpolate(x, scale_factor=(1.3, 0.7), mode="bilinear", antialias=True),
        randn(1, 1, 3, 3),
    ),
}
