"""Norms in training give the loop's results, and leave their buffers as the loop does."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import batch_rules
from tests.batch_rules.helpers import autograd, looped, rand

pytestmark = pytest.mark.usefixtures("rules")

NORMS = {
    "batch": partial(nn.BatchNorm1d, 3),
    "cumulative": partial(nn.BatchNorm1d, 3, momentum=None),
    "instance": partial(nn.InstanceNorm1d, 3, affine=True, track_running_stats=True),
}
X = rand(4, 2, 3, 5) * torch.arange(1, 5).view(4, 1, 1, 1)


def loss(norm, x):
    return norm(x).sin().sum()


def one_gradient(norm, reference):
    return grad(partial(loss, norm))(X[0]), autograd(partial(loss, reference), X[0])


def both_jacobians(norm, reference):
    return [f(norm)(X[0]) for f in (jacrev, jacfwd)], [jacobian(reference, X[0]) for _ in range(2)]


def per_sample_gradients(norm, reference, mapper=vmap):
    got = mapper(grad(partial(loss, norm)))(X)
    return got, looped(partial(autograd, partial(loss, reference)), X)


def in_chunks(norm, reference):
    return per_sample_gradients(norm, reference, partial(vmap, chunk_size=3))


def with_buffers_as_arguments(norm, reference):
    def with_buffers(x, buffers):
        return loss(partial(functional_call, norm, buffers), x)

    got = vmap(grad(with_buffers), (0, None))(X, dict(norm.named_buffers()))
    return got, looped(partial(autograd, partial(loss, reference)), X)


def in_nested_vmaps(norm, reference):
    got = vmap(vmap(norm), 1)(X.unflatten(0, (2, 2)).transpose(0, 1))
    return got.flatten(0, 1), looped(reference, X)


def called_twice(norm, reference):
    def pair(norm, x):
        return norm(x) + norm(x.square())

    return vmap(partial(pair, norm))(X), looped(partial(pair, reference), X)


def with_our_vmap(norm, reference):
    return per_sample_gradients(norm, reference, batch_rules.vmap)


def with_lanes_that_part(norm, reference):
    def branching(norm, x):
        y = norm(x)
        return y if x.mean().round() % 2 else norm(-y)

    return batch_rules.vmap(partial(branching, norm))(X), looped(partial(branching, reference), X)


def with_no_lanes(norm, reference):
    return vmap(norm)(X[:0]), X[:0]


def is_like_the_loop(make, use):
    norm = make().double()
    with torch.no_grad():
        norm(X[1])
    reference = copy.deepcopy(norm)
    assert_close(*use(norm, reference))
    assert_close(norm.state_dict(), reference.state_dict())


@pytest.mark.filterwarnings("ignore:batch_rules.vmap ran lanes")
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(
    "use",
    [
        *(one_gradient, both_jacobians, per_sample_gradients, in_chunks, with_buffers_as_arguments),
        *(in_nested_vmaps, called_twice, with_our_vmap, with_lanes_that_part, with_no_lanes),
    ],
)
def test_results_and_statistics(kind, use):
    is_like_the_loop(NORMS[kind], use)


def test_an_ensemble_whose_gradients_capture_its_buffers():
    norms = [nn.BatchNorm1d(3).double() for _ in X]
    _, buffers = stack_module_state(norms)
    base = copy.deepcopy(norms[0])
    got = vmap(lambda own, x: grad(partial(loss, partial(functional_call, base, own)))(x))(
        buffers, X
    )
    assert_close(got, torch.stack([autograd(partial(loss, n), x) for n, x in zip(norms, X)]))
    assert_close(buffers, stack_module_state(norms)[1])


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_reading_what_other_lanes_write_is_refused(modes):
    norm = nn.BatchNorm1d(3).double()
    with pytest.raises(RuntimeError, match="both updated and read"):
        vmap(lambda x: [norm.train(mode)(x) for mode in modes])(X)


def test_an_update_spoils_no_earlier_graph():
    norm, x = nn.BatchNorm1d(3).double(), X[0].clone().requires_grad_()
    earlier = loss(norm, x)
    vmap(norm)(X)
    assert_close(torch.autograd.grad(earlier, x)[0], autograd(partial(loss, norm), x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["batch", "instance"])
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release cannot script")
def test_a_patched_norm_can_still_be_scripted(kind):
    norm = NORMS[kind]().double()
    assert_close(torch.jit.script(norm)(X[0]), norm(X[0]))


@pytest.mark.parametrize("name", ["running_mean", "running_var", "num_batches_tracked"])
def test_reading_a_buffer_is_refused_where_the_lanes_update_it(name):
    norm = nn.BatchNorm1d(3).double()

    def read():
        return getattr(norm, name).sum()

    for function in (lambda x: read() + norm(x), lambda x: norm(x) + read()):
        with pytest.raises(RuntimeError, match="both updated and read"):
            vmap(function)(X)
    norm.eval()
    assert_close(vmap(lambda x: norm(x) + read())(X), looped(norm, X) + read())
    assert not hasattr(nn.BatchNorm1d, name)
