"""The shipped index of names, and choosing ops by it."""

import re

import pytest

from vmap_conformance.errors import UsageError
from vmap_conformance.knowledge.names import SHIPPED_INDEX, shipped_index
from vmap_conformance.knowledge.selection import select, select_ops
from vmap_conformance.results.result import Status
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target

INDEX = shipped_index()
OPS = sorted(INDEX.ops)
GRID_SAMPLE = ["nn.functional.grid_sample", "nn.functional.grid_sample.extended"]


@pytest.fixture(scope="module")
def recorded():
    return Store(SHIPPED).read(Target(INDEX.torch))


def test_it_covers_the_recorded_ops(recorded):
    missing = {key.op for key in recorded} - set(OPS)
    assert missing == set(), "run `vmap-conformance index --ops` with one of them"


def test_every_op_that_ran_reaches_something(recorded):
    ran = {op for (op, check), v in recorded.items() if (check, v.status) == ("vmap", Status.PASS)}
    assert [op for op in sorted(ran & set(OPS)) if not INDEX.ops[op].forward] == []


def test_an_op_reaches_every_overload_that_it_falls_back_on(recorded):
    missed = {
        (op, overload)
        for (op, _), verdict in recorded.items()
        if verdict.status is Status.FALLBACK and op in INDEX.ops
        for overload in verdict.reason.split()
        if overload not in INDEX.ops[op].forward + INDEX.ops[op].backward
    }
    assert missed == set()


def test_it_is_written_as_it_is_read():
    assert INDEX.to_json() == SHIPPED_INDEX.read_text()


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("F.grid_sample", GRID_SAMPLE),
        ("TORCH.NN.FUNCTIONAL.GRID_SAMPLE", GRID_SAMPLE),
        ("grid_sample", GRID_SAMPLE),
        ("F.grid_s*", GRID_SAMPLE),
        ("grid sample", GRID_SAMPLE),
        ("grid-sample", GRID_SAMPLE),
        ("`F.grid_sample`", GRID_SAMPLE),
        ("y = x.cumsum(0)", ["cumsum"]),
        ("at::native::cumsum", ["cumsum"]),
        ("grad_fn=<CumsumBackward0>", ["cumsum"]),
        ("a@b", ["__rmatmul__", "matmul"]),
        ("query @ key", ["__rmatmul__", "matmul"]),
        ("count==0", ["eq"]),
        ("nn.LSTM", ["lstm"]),
        ("torch.nn.modules.rnn.lstm", ["lstm"]),
        ("aten::lstm.input", ["lstm"]),
        ("torch.ops.aten.lstm.input", ["lstm"]),
        ("torch.arccos", ["acos"]),
        ("Tensor.arccos_", ["acos"]),
        ("x.cumsum_(0)", ["cumsum"]),
        ("@", ["__rmatmul__", "matmul"]),
        ("torch.relu", ["nn.functional.relu"]),
        ("torch.det", ["linalg.det", "linalg.det.extended"]),
        ("torch.max", ["max.binary", "max.reduction_no_dim", "max.reduction_with_dim"]),
        ("Tensor.T", ["T"]),
        ("Tensor.t", ["t"]),
        ("Tensor.unfold", ["unfold"]),
        ("nn.Unfold", ["nn.functional.unfold"]),
        ("nn.LazyLinear", ["nn.functional.linear"]),
        ("CdistBackward0", ["cdist", "cdist.extended"]),
    ],
)
def test_a_spelling_picks_its_ops(name, ops):
    assert select_ops(OPS, name) == ops


def test_names_and_globs_of_ops_keep_their_meaning():
    for pattern in [*OPS, "*", "**", "linalg.*", "*conv*,add", "?", "nn.functional.conv[12]d"]:
        assert select_ops(OPS, pattern) == select("op", pattern, OPS)


def test_reaching_sees_composite_ops_and_backward_passes():
    def reaching(overloads, ops=None):
        return select_ops(OPS, ops, overloads)

    assert reaching("aten::index_fill.int_Tensor") == [
        "index_fill",
        "torch.ops.aten.trace_backward",
    ]
    assert "index_copy" in reaching("aten::index_fill*")  # in its backward
    assert reaching("aten::_cdist_backward") == ["cdist"]
    assert reaching("aten::linear", "lstm,add") == ["lstm"]
    assert "add" not in reaching("aten::mv")  # which the checks call around every op
    assert select_ops([*OPS, "of_a_later_release"], None, "lstm") == ["lstm", "of_a_later_release"]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (("F.grid_sampel",), "unknown op 'F.grid_sampel'; did you mean F.grid_sample"),
        (("no-such",), "unknown op 'no-such'"),
        (("*nothing",), "unknown op '*nothing'"),
        (("nn.Identity",), "no op of the sweep calls nn.Identity"),
        (
            (None, "aten::index_fil"),
            "unknown overload 'aten::index_fil'; did you mean aten::index_f",
        ),
        (("add", "aten::lstm.input"), "no op among 'add' reaches aten::lstm.input"),
        (("F.relu", None, True), "unknown op 'F.relu'"),
        ((None, "aten::add", True), "not a library's own"),
    ],
)
def test_a_selection_of_nothing_says_why(selection, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        select_ops(OPS, *selection)
