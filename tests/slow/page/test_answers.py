"""The answer above the list is true for the reader's release, device, dtype and rules."""

from urllib.parse import quote

import pytest

from vmap_conformance.knowledge import glossary
from vmap_conformance.knowledge.known_issues import known_issues
from vmap_conformance.knowledge.name_search import NameSearch
from vmap_conformance.knowledge.names import shipped_index
from vmap_conformance.knowledge.pitfalls import PITFALLS
from vmap_conformance.knowledge.refusals import REFUSALS
from vmap_conformance.reports.safety import OpResults, Safety
from vmap_conformance.results.store import SHIPPED, Store
from vmap_conformance.results.target import Target

# `mul` is wrong in float16 alone, and only 2.16 has a later check and a rule for `histc`.
FILES = {
    "torch-2.13/cpu-float64.txt": (
        "[mul]\npass: vmap grad\n[zeros]\nuntested no-tensor-input: vmap grad\n"
        "[histc]\nfallback aten::histc: vmap\n[fill.extended]\npass: vmap"
    ),
    "torch-2.13/cpu-float64-rules.txt": "[histc]\npass: vmap",
    "torch-2.13/cpu-float16.txt": (
        "[mul]\nwrong nan: vmap\npass: grad\n[histc]\nfallback aten::half_histc: vmap"
    ),
    "torch-2.13/cpu-float16-rules.txt": "[mul]\npass: vmap",
    "torch-2.16/cpu-float64.txt": "[mul]\npass: vmap grads_batched\n[histc]\npass: vmap",
}


@pytest.fixture
def ask(small):
    def ask(query, state="", release="2.13"):
        page = small(f"release={release}&q={quote(query)}&{state}", FILES)
        page.answer = page.find("#answer").text
        return page

    return ask


def test_safe_names_its_dtypes_and_does_not_hide_the_others(ask):
    page = ask("torch.mul")
    assert page.texts("#answer li") == [
        "safe in float64 on cpu",
        "can be silently wrong in float16 on cpu, under vmap",
        "not recorded in float32, bfloat16, complex128 and int64 on cpu, or on any other device",
    ]
    assert page.texts("#grid .worse") == ["worse in float16"]


def test_the_answer_follows_the_dtype_the_rules_and_the_release(ask):
    assert "With batch_rules it is safe in float16" in ask("mul", "on=cpu-float16").answer
    assert ask("mul", "rules=on").texts("#answer li")[0] == "safe in float64 and float16 on cpu"
    assert "not recorded in float32, float16" in ask("mul", release="2.16").answer


@pytest.mark.parametrize("on", ["cpu-bfloat16", "cuda-float32"])
def test_a_target_that_is_not_recorded_is_said_to_be_so(ask, on):
    page, (device, dtype) = ask("mul", f"on={on}"), on.split("-")
    assert page.texts("#answer li")[0].startswith(f"not recorded in {dtype}")
    assert f"update --device {device} --dtype {dtype}" in page.find("#notices").text
    assert page.value("on") == on


def test_an_op_that_was_never_compared_is_untested(ask):
    page = ask("torch.zeros")
    assert "could not be tested" in page.answer and "safe" not in page.answer
    assert page.texts(".card summary") == ["Nothing was compared: 2 untested"]


def test_the_sentence_on_an_overload_follows_the_target(ask):
    assert "loops over the batch" in ask("aten::histc").answer
    for page in (ask("aten::histc", "rules=on"), ask("aten::histc", release="2.16")):
        assert "no recorded call loops" in page.answer and "loops over the batch" not in page.answer
    assert "not known for torch 2.16" in ask("aten::mul.Tensor", release="2.16").answer


def test_a_warning_finds_a_kernel_that_only_another_dtype_takes(ask):
    page = ask("We have not yet implemented the batching rule for aten::half_histc. Please file")
    assert page.ops == ["histc"] and "torch 2.13, cpu-float16" in page.answer


def test_an_overload_of_another_device_does_not_find_its_cpu_twin(shipped):
    page = shipped("q=aten::_scaled_dot_product_flash_attention")
    assert page.ops == [] and "Nothing is known" in page.find("#answer").text


@pytest.mark.parametrize("state", ["", "status=crash&check=grad", "on=cpu-int64&rules=on"])
def test_a_pasted_error_is_explained_whatever_the_filters(ask, state):
    finding = next(finding for finding in known_issues().findings.values() if finding.errors)
    assert finding.title.replace("`", "") in ask(f"Error: {finding.errors[0]}", state).answer
    assert (
        "GroupNorm"
        in ask(
            "Batch norm got a batched tensor as input while the running_mean or running_var", state
        ).answer
    )


def test_a_pasted_error_is_never_called_safe(ask):
    page = ask("RuntimeError: mul: something that nobody has seen")
    assert page.ops == ["mul"]
    assert "safe" not in page.answer and "No fault" not in page.find("#view").text


def test_a_check_is_found_by_its_name_or_its_purpose(ask):
    assert "vmap(grad(f))" in ask("per-sample gradients").answer
    page = ask("grads_batched")
    assert "not recorded for torch 2.13, cpu-float64" in page.answer
    page.link("torch 2.16").click()
    page.link("Show every op under it").click()
    assert (page.value("check"), page.ops) == ("grads_batched", ["mul"])
    assert "It is not recorded" in ask("vmap_autocast").answer


def test_a_module_is_not_called_safe_where_only_its_op_is(small):
    files = {"torch-2.13/cpu-float64.txt": "[nn.functional.batch_norm]\npass: vmap jvp"}
    assert small("q=F.batch_norm", files).texts("#answer li")[0].startswith("safe")
    answer = small("q=nn.BatchNorm2d", files).find("#answer").text
    assert "can be refused" in answer and "In training mode" in answer


def test_nicknames_and_names_that_are_not_ops_are_found(shipped):
    assert shipped("q=sdpa").ops[0] == "nn.functional.scaled_dot_product_attention"
    assert shipped("q=aten::mkldnn_rnn_layer").ops == ["lstm"]
    assert "Activation checkpointing" in shipped("q=checkpoint").find("#answer").text


def test_the_frames_of_a_traceback_choose_the_cause_but_name_no_op(ask):
    page = ask(
        'File "torch/nn/modules/batchnorm.py", line 9, in forward torch.mul(a, b) RuntimeError: '
        "an in-place operation that would mutate a captured Tensor"
    )
    assert "In training mode, batch norm" in page.answer and page.ops == []


def test_only_the_traceback_counts_and_its_last_call_narrows_the_causes(shipped):
    pasted = (
        "Warning: we have not yet implemented the batching rule for aten::histc. "
        'Traceback (most recent call last): File "a.py", line 9, in collate torch.stack(rows) '
        "RuntimeError: stack expects each tensor to be equal size"
    )
    answer = shipped(f"q={quote(pasted)}").find("#answer").text
    assert "shows no transform" in answer and "different shapes" in answer
    assert "histc" not in answer and "ctc_loss" not in answer


def test_the_page_and_lookup_give_the_same_advice(ask):
    signs = [f"{frames} {part}" for each in PITFALLS for part, frames in each.signs.items()]
    phrases = [phrase for each in REFUSALS for phrase in each.messages.values()]
    texts = [f"Error: {text}" for text in (*signs, *phrases)]
    by_page = ask("").script("return arguments[0].map((t) => obstacleIn(t)?.advice)", texts)
    by_lookup = [known_issues().quoted_in(" ".join(text.split()))[0] for text in texts]
    assert sum(map(bool, by_page)) > 30
    assert by_page == [each and each.advice for each in by_lookup]


def test_extended_is_explained(ask):
    assert ask("fill").texts("#grid .tag") == ["more calls"]
    assert glossary.TERMS["extended"].replace("`", "") in ask("", "op=fill.extended").dialog


def test_the_page_and_lookup_give_the_same_verdicts(shipped):
    store, index = Store(SHIPPED), shipped_index()
    grids, search = store.grids(store.targets()), NameSearch(index, index.ops)
    names = sorted({name for its in index.ops.values() for name in (*its.modules, *its.spellings)})
    names = [name for name in names[::12] if search.meaning(name)]
    by_page = shipped().script(
        """const opsOf = (name) => Array.from(meaningsOf(name)[0].ops, (i) => OPS[i]);
        return arguments[0].map((name) => TARGETS.map((target) =>
            [name, target.name, safetyOf(opsOf(name), target)?.safety ?? "NOT_RECORDED"]))""",
        names,
    )
    differing = [
        (name, target, safety)
        for row in by_page
        for name, target, safety in row
        if OpResults(search.meaning(name).ops, grids, known_issues()).safety(Target.parse(target))
        is not Safety[safety]
    ]
    assert len(names) > 50 and differing == []
