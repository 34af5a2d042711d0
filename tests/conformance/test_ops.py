"""The sweep of torch's ops, against this checkout's expect files."""

from vmap_conformance.sweep.suite import Suite

test_op = Suite(expected="expected")
