"""Any stack of transforms, with its references, shrinking and script."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planted.functions import pointwise, rand, reverses_lanes, wrong_cube
from vmap_conformance import check

DERIVATIVES = ["grad", "vjp", "jvp", "jacrev", "jacfwd"]


def smooth(x, w):
    return (x @ w).tanh(), x.sin().sum()


def entry_of(fn, args, name, **options):
    return check(fn, args, checks=name, **options)[name]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.sampled_from(["vmap", *DERIVATIVES]), min_size=1, max_size=3))
def test_a_right_function_passes_any_stack(steps):
    entry = entry_of(smooth, (rand(2, 3) - 1, rand(3, 2) - 1), "_".join(steps))
    assert (entry.status, entry.reason) == ("pass", ""), entry.explanation


@pytest.mark.parametrize(
    "name",
    [
        *("grad_vmap_hessian", "backward_vmap_grad", "backward_backward", "vmap_vmap_vmap"),
        *("vmap_jvp_vjp_vmap", "jvp_jvp_grad_grad", "functionalize", "vmap_functionalize_grad"),
        *("linearize", "compile", "compile_vmap_grad", "backward_compile"),
    ],
)
def test_named_stacks_pass_on_a_right_function(name):
    entry = entry_of(lambda x: x.sin() * x.sum(), (rand(3),), name)
    assert (entry.status, entry.reason) == ("pass", ""), entry.explanation


@pytest.mark.parametrize(
    "name", ["vmap_vjp", "grad_vmap_grad", "backward", "jvp_jvp", "vmap_jacfwd"]
)
def test_finite_differences_reach_into_every_stack(name):
    assert entry_of(wrong_cube, (rand(3),), name).status == "wrong"


@pytest.mark.parametrize("name", ["vmap_vmap_vmap", "jacrev_vmap", "backward_vmap_grad"])
def test_a_wrong_rule_shows_in_every_stack_with_vmap(name):
    assert entry_of(lambda x: reverses_lanes(x).sin(), (rand(3),), name).status == "wrong"


# sin, with every derivative written by hand, and the third one wrong.
MINUS_SIN = pointwise(lambda x: -x.sin(), lambda x: x.cos())
WRONG_AT_THIRD_ORDER = pointwise(torch.sin, pointwise(torch.cos, MINUS_SIN))


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *(("grad", "pass"), ("grad_grad", "pass"), ("hessian", "pass")),
        *(("grad_grad_grad", "wrong"), ("jvp_grad_grad", "wrong"), ("grad_vmap_hessian", "wrong")),
    ],
)
def test_a_fault_that_shows_only_at_third_order(name, status):
    assert entry_of(WRONG_AT_THIRD_ORDER, (rand(3),), name).status == status


@pytest.mark.parametrize("name", ["grad_grad_grad", "grad_jvp_grad", "jvp_jvp_jvp"])
@pytest.mark.parametrize("small", [3e-7, 2e-6, 1.7e-5, 6e-5])
def test_an_output_that_is_tiny_by_chance_raises_no_alarm(name, small):
    x = torch.tensor([0.7, small, 1.3], dtype=torch.float64)
    assert entry_of(torch.neg, (x,), name).status == "pass"
    assert entry_of(WRONG_AT_THIRD_ORDER, (x,), "grad_grad_grad").status == "wrong"


def wrong_when_compiled(x):
    return x.sin() + torch.compiler.is_compiling()


@pytest.mark.parametrize(
    ("name", "status"), [("vmap", "pass"), ("compile", "wrong"), ("compile_vmap", "wrong")]
)
def test_a_fault_that_shows_only_when_compiled(name, status):
    entry = entry_of(wrong_when_compiled, (rand(3),), name)
    assert entry.status == status
    if entry.fails:
        assert "it passes without compile" in entry.explanation
        with pytest.raises(AssertionError, match="not close"):
            exec(entry.repro, {})


def test_the_backend_is_the_one_asked_for():
    @torch._dynamo.register_backend
    def off_by_one(graph, examples):
        return lambda *xs: [y + 1 for y in graph(*xs)]

    assert entry_of(torch.sin, (rand(3),), "compile", compile_backend="off_by_one").fails
    with pytest.raises(ValueError, match="Invalid backend"):
        check(torch.sin, (rand(3),), checks="compile", compile_backend="nowhere")


def test_a_function_that_ran_eagerly_is_no_pass():
    assert entry_of(torch.sin, (rand(3),), "compile").status == "pass"
    with torch.compiler.set_stance("force_eager"):
        entry = entry_of(torch.sin, (rand(3),), "compile")
    assert (entry.status, list(entry.excused)) == ("untested", ["no-graph"])


def test_what_does_not_compile_alone_is_not_the_fault_of_vmap():
    def breaks_the_graph(x):
        torch._dynamo.graph_break()
        return x.sin()

    assert entry_of(breaks_the_graph, (rand(3),), "compile_vmap").status == "unsupported"


def test_the_script_of_a_deep_stack_is_shrunk_and_shows_the_fault():
    entry = entry_of(torch.linalg.det, (rand(4, 4),), "vmap_jacfwd_jvp")
    if entry.status != "wrong":
        pytest.skip("this release has mended the second derivative of det")
    assert "shrunk" in entry.explanation and "vmap_conformance" not in entry.repro
    with pytest.raises(AssertionError, match="not close"):
        exec(entry.repro, {})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("vmap_gard", "'gard' is no step"),
        ("vmap__grad", "'' is no step"),
        ("vmap_backward", "backward is plain autograd, which cannot run inside vmap"),
        ("compile_grad_compile", "would swallow the inner one"),
        ("_".join(["grad"] * 6), "the limit is 5"),
        ("vmap_compile", "cannot run it even on x \\* x"),
        ("grad_vmap_*", "spell out a stack"),
    ],
)
def test_an_unknown_or_impossible_stack_names_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        check(torch.sin, (rand(3),), checks=name)


def test_stacks_go_through_the_command_line_and_its_files(shell):
    small = ("--db", "tests.fixtures.small_ops:FEWER", "-n", 0)
    stacks = ("--checks", "vmap,backward_vmap_vjp,compile_vmap", "--compile-backend", "eager")
    assert shell.cli("run", *small, *stacks, "--log", "log").returncode == 1
    assert shell.cli("update", "log").returncode == 0
    (path,) = shell.folder.glob("expected/*/*.txt")
    assert "[sine]\npass: vmap backward_vmap_vjp compile_vmap\n" in path.read_text()
    assert shell.cli("run", *small, *stacks).returncode == 0
    assert "| compile_vmap |" in shell.cli("table").stdout
    assert "wrong values" in shell.cli("explain", "leaky", "vjp_vmap", *small[:2]).stdout

    refused = shell.cli("run", *small, "--checks", "vmap_compile", *stacks[2:])
    assert (refused.returncode, "impossible stack" in refused.stderr) == (2, True)
