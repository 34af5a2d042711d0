"""The sweep of torch's ops: `pytest --pyargs vmap_conformance.sweep.test_ops -n auto`."""

from vmap_conformance.sweep.suite import Suite

test_op = Suite()
