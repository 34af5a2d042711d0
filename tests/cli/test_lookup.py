"""`lookup`, on the shipped index and findings."""

import io

import pytest

from vmap_conformance.knowledge.known_issues import known_issues
from vmap_conformance.knowledge.names import shipped_index
from vmap_conformance.reports.lookup import Lookup
from vmap_conformance.reports.setting import Setting
from vmap_conformance.results.store import SHIPPED, Store

FALLBACK_WARNING = (
    "x.py:3: UserWarning: There is a performance drop because we have not yet implemented the "
    "batching rule for aten::histc. Please file us an issue on GitHub so that we can prioritize "
    "its implementation. (Triggered internally at ../functorch/BatchedFallback.cpp:82.)"
)
TRACEBACK = """Traceback (most recent call last):
  File "train.py", line 9, in loss
    return F.mse_loss(model(x), y)
  File "torch/_functorch/eager_transforms.py", line 1, in grad
RuntimeError: ZeroTensors are immutable. Please use the materialized zero tensor
"""


@pytest.fixture(scope="module")
def answer():
    lookup = Lookup(Store(SHIPPED), Setting("2.13", "float64"))
    return lambda question: "\n".join(lookup.answer(question))


def test_the_answer_follows_the_expect_files(cli, tmp_path):
    files = {
        "torch-2.13/cpu-float64": "wrong values: vmap grad\nfallback aten::a: jvp",
        "torch-2.13/cpu-float64-rules": "pass: vmap grad jvp",
        "torch-2.14/cpu-float64": "pass: vmap\nunsupported no-forward-ad: jvp",
    }
    for name, text in files.items():
        path = tmp_path / "own" / f"{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"format 1\n[index_fill]\n{text}\n")
    (tmp_path / "own" / "notes.txt").write_text("[index_fill]\ngrad: Our ticket 7.")
    status, out, _ = cli("lookup", "x.index_fill_", "--expected", "own", "--torch", "2.13")
    assert status == 0
    headline, *_, unknown, slow, note, releases, gaps, ops = out.splitlines()
    assert headline == (
        "Tensor.index_fill_: ordinary use can be silently wrong in torch 2.13 for float64 on cpu, "
        "under vmap and grad. With batch_rules it is safe for float64 on cpu, but it is recorded "
        "only under vmap, grad and jvp."
    )
    assert "[index-fill-last-value]. In 2.13; not in 2.14;" in out
    assert (
        unknown == "  - index_fill under grad: wrong values, of unknown cause, for float64 on cpu."
    )
    assert slow == "Slow under jvp: vmap loops over aten::a. batch_rules vectorises that."
    assert (note, ops) == ("Note: Our ticket 7.", "Tested as: index_fill.")
    assert releases == "In 2.14: safe for float64 on cpu."
    assert gaps.startswith("Not recorded in torch 2.13: float32, bfloat16, float16 and other dev")
    out = cli("lookup", "index_fill", "--expected", "own", "--torch", "2.14")[1]
    assert out.startswith("torch.index_fill: ordinary use is safe in torch 2.14 for float64")
    assert "but it is recorded only under vmap and jvp" in out


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("torch.matmul", ["ordinary use is safe"]),
        ("a @ b", ["ordinary use is safe", "matmul"]),
        ("fft.fft2", ["ordinary use is safe", "Corner cases", "`dim=()`"]),
        ("f.GRID_SAMPLE", ["F.grid_sample: ordinary use can be silently wrong", "`in_dims`"]),
        ("nn.LSTM", ["ordinary use can raise", "rnn-writes-in-place", "refused under vmap"]),
        ("LayerNorm", ["nn.LayerNorm: ordinary use can be silently wrong", "hessian"]),
        ("nn.Linear", ["can give another dtype", "safe under vmap, grad and vmap_grad"]),
        ("self.weight.cumsum(0)", ["Tensor.cumsum: ordinary use is safe"]),
        ("torch.eye", ["could not be tested"]),
        ("aten::lstm.input", ["vmap has nothing for it", "Tested as: lstm."]),
        ("aten::linear", ["vmap decomposes it"]),
        ("aten::_cdist_backward", ["has a batching rule", "[cdist-backward]", "Reached by: cdist"]),
        ("aten::cudnn_convolution", ["no op of the sweep calls it"]),
        ("linalg.polar", ["is not recorded in torch 2.13", "2.14"]),
        ("empty-dim-list", ["corner case", "import torch", "same(vmap(f)(x), loop(f, x))"]),
        (FALLBACK_WARNING, ["aten::histc", "only the fallback", "batch_rules vectorises"]),
        (FALLBACK_WARNING.replace("aten::histc", "mylib::rope"), ["about speed", "register_vmap"]),
        (
            "NYI: querying is_contiguous inside of vmap for memory_format",
            ["only the contiguous memory format"],
        ),
        ("nn.GRU", ["It can be refused under vmap."]),
        ("x.item()", ["Tensor.item: ordinary use can be refused in torch 2.13 for float64"]),
        ("aten::nonzero", ["has a batching rule for it, which may only refuse the call."]),
        ("aten::mm", ["has a batching rule for it."]),
        ("_cdist_backward", ["Ops that reach aten::_cdist_backward: ordinary use"]),
        ("==", ["The operator ==: ordinary use is safe", "Slow under vmap_inplace"]),
        ("vmap_strides", ["vmap_strides is a check. With lanes that are transposed"]),
        ("kink-inside", ["kink-inside is an excuse. An op inside the function is at a kink"]),
        ("torch.func.grad", ["grad is a check"]),
        ("data-dependent", ["data-dependent is a reason for `unsupported`"]),
        ("lstm.input", ["aten::lstm.input: "]),
        ("sdpa", ["F.scaled_dot_product_attention: "]),
        ("Per-sample gradients", ["vmap_grad is a check"]),
        ("vmap(grad(f))", ["vmap_grad is a check"]),
        ("aten::mkldnn_rnn_layer", ["Reached by: lstm."]),
        ("aten::_scaled_dot_product_flash_attention", ["is untested"]),
        ("nn.BatchNorm2d", ["refused under vmap, grad and vmap_grad", "training mode"]),
        ("torch.utils.checkpoint.checkpoint", ["chunk_size", "batch_rules.enabled()"]),
        ("pack_padded_sequence(x, lengths)", ["padded batch"]),
        ("torch.autocast", ["Cast the operands"]),
        ("x[i] = y + z * 2", ["The operator []=: "]),
        ("Lane", ["One element of a batch"]),
        (FALLBACK_WARNING.upper(), ["aten::histc", "only the fallback"]),
        (TRACEBACK, ["[mse-loss-hessian-product]"]),
        (
            "Trying to use forward AD with _cdist_forward that does not support it",
            ["aten::_cdist_forward"],
        ),
        (
            "the derivative for '_cdist_backward' is not implemented.",
            ["Reached by: cdist", "silently wrong", "[cdist-backward]"],
        ),
        ("vmap: It looks like you're calling .item() on a Tensor.", ["batch_rules.vmap"]),
        ("RuntimeError: cdist: a message that no finding has", ["torch.cdist: "]),
        ("torch._C._LinAlgError: linalg.inv: The diagonal element 1 is zero", ["linalg.inv: "]),
        ("RuntimeError: required rank 4 tensor to use channels_last format", ["[channels-last]"]),
    ],
)
def test_a_question_in_the_users_words(answer, question, parts):
    assert [part for part in parts if part not in answer(question)] == []


def test_every_message_of_a_finding_leads_to_it(answer):
    for finding in known_issues().findings.values():
        for message in finding.errors:
            assert f"[{finding.id}]" in answer(f"RuntimeError: {message}")


def test_any_spelling_is_answered_in_a_few_lines(answer):
    ops = shipped_index().ops.values()
    names = {name for op in ops for name in (*op.spellings[:1], *op.modules)}
    assert [name for name in sorted(names)[::5] if answer(name).count("\n") > 36] == []


def test_a_librarys_op_is_not_taken_for_torchs_of_that_name(cli, tmp_path):
    path = tmp_path / "own" / "torch-2.13" / "cpu-float64.txt"
    path.parent.mkdir(parents=True)
    path.write_text("format 1\nops own\n[sin]\npass: vmap\n[mylib::rope]\nwrong values: vmap\n")
    assert "sin: ordinary use is safe" in cli("lookup", "sin", "--expected", "own")[1]
    assert cli("lookup", "aten::cos", "--expected", "own")[0] == 2  # torch's sin reaches it
    assert "silently wrong" in cli("lookup", "torch.ops.mylib.rope", "--expected", "own")[1]
    assert "did you mean mylib::rope" in cli("lookup", "mylib::ropes", "--expected", "own")[2]


def test_a_message_leads_to_a_finding_that_the_files_lack(cli, tmp_path):
    path = tmp_path / "few" / "torch-2.13" / "cpu-float64.txt"
    path.parent.mkdir(parents=True)
    path.write_text("format 1\n[sin]\npass: vmap\n")
    out = cli("lookup", TRACEBACK, "--expected", "few")[1]
    assert "[mse-loss-hessian-product]. These expect files do not show it." in out


@pytest.fixture
def ask(cli, tmp_path):
    passes = "pass: vmap grad vmap_grad"
    files = {
        "2.13/cpu-float64": f"[sin]\n{passes}\n[cos]\n{passes}\n[tan]\npass: vmap_errors\n"
        "unsupported no-forward-ad: jvp",
        "2.13/cpu-float32": f"[sin]\n{passes}",
        "2.13/cpu-bfloat16": "[sin]\nwrong values: vmap\npass: grad vmap_grad",
        "2.13/cpu-bfloat16-rules": "[sin]\npass: vmap",
        "2.16/cpu-float64": f"partial\n[sin]\n{passes}",
    }
    for name, text in files.items():
        path = tmp_path / "few" / f"torch-{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"format 3\n{'overlay' * ('rules' in name)}\n{text}\nend\n")
    return lambda words: cli("lookup", "--expected", "few", *words.split())[1]


@pytest.mark.parametrize(
    ("words", "says", "omits"),
    [
        ("sin --torch 2.13", "wrong in torch 2.13 for bfloat16 on cpu, under vmap.", "use is safe"),
        ("sin --torch 2.13", "It is safe for float64 and float32 on cpu.", "safe under vmap,"),
        ("sin --torch 2.13 --dtype torch.float32", "safe in torch 2.13 for float32", "wrong"),
        ("sin --torch 2.13 --rules", "safe in torch 2.13 with batch_rules for bfloat16", "wrong"),
        ("sin --torch 2.13 --dtype float16", "update --ops sin --dtype float16`", "safe"),
        ("sin --torch 2.13 --device cuda:0", "not recorded in torch 2.13 on cuda", "safe"),
        ("sin --torch 2.16", "Not recorded in torch 2.16: float32, bfloat16", "nearest"),
        ("sin --torch 2.16", "In 2.13: can be wrong for bfloat16", "is not recorded"),
        ("sin --torch 2.16 --dtype bfloat16", "nearest release that has it is 2.13", "use is safe"),
        ("cos --torch 2.16", "is safe in torch 2.13 for float64", "safe in torch 2.16"),
        ("sin --torch 2.9", "is not recorded in torch 2.9", "safe in torch 2.9"),
        ("tan --torch 2.13", "It is untested", "safe"),
    ],
)
def test_the_answer_is_true_for_the_readers_setting(ask, words, says, omits):
    assert says in ask(words) and omits not in ask(words)


NO_STORAGE = "RuntimeError: Cannot access data pointer of Tensor that doesn't have storage"


@pytest.mark.parametrize(
    ("frame", "says", "omits"),
    [
        ('File "a.py", line 3, in f\n  return F.ctc_loss(x, y)', "[ctc-loss-lists]", "split"),
        ("----> 3     return x.tensor_split(at)\n  4 F.ctc_loss(x)", "[tensor-split", "ctc"),
        ("│ ❱ 3 │ return x.numpy()   │", "no memory of its own", "ctc"),
        (
            'File "a.py", line 3, in f\n  F.ctc_loss(x.numpy())\n             ^^^^^^^^^',
            "no memory of its own",
            "ctc",
        ),
        (r'File "torch\nn\modules\rnn.py", line 9, in forward', "padded batch", "ctc"),
    ],
)
def test_the_frames_tell_the_causes_of_a_message_apart(answer, frame, says, omits):
    text = answer(f"Traceback (most recent call last):\n{frame}\n{NO_STORAGE}")
    assert says in text and omits not in text


@pytest.mark.parametrize(
    "error",
    [
        "sin(): bad argument",
        "RuntimeError: torch.sin went wrong",
        "Batching rule not implemented for aten::sin. We could not generate a fallback.",
        'File "a.py", line 3, in f\n    return torch.sin(x)\nRuntimeError: something new',
        FALLBACK_WARNING,
    ],
)
def test_an_error_is_never_answered_with_a_verdict(answer, error):
    assert "safe" not in answer(error) and "ordinary use" not in answer(error)


def raised(*lines):
    return "\n".join(["Traceback (most recent call last):", *lines])


IN_VMAP = 'File "torch/_functorch/vmap.py", line 1, in vmap_impl'
TOO_LARGE = "RuntimeError: output with shape [] doesn't match the broadcast shape [3]"
NO_GRAPH = "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"


@pytest.mark.parametrize(
    ("pasted", "says", "omits"),
    [
        (
            FALLBACK_WARNING.replace("histc", "_scaled_dot_product_flash_attention_for_cpu")
            + raised(IN_VMAP, "RuntimeError: vmap: It looks like data-dependent control flow"),
            "`torch.where`",
            "attention",
        ),
        (
            raised(IN_VMAP, 'File "a.py", line 3, in f', "  total += x.sum()", TOO_LARGE),
            "out-of-place",
            "[rnn-writes-in-place]",
        ),
        (
            raised(IN_VMAP, 'File "a.py", line 3, in f', "  x @ torch.ones(5)", "ValueError: no"),
            "@: no known fault",
            "torch.ones",
        ),
        (raised('File "a.py", line 3', "  y.backward()", NO_GRAPH), "shows no transform", "safe"),
        (raised(IN_VMAP, NO_GRAPH), "A batched tensor says", "shows no transform"),
        (
            "NotImplementedError: Trying to use forward AD with _cdist_forward that does not",
            "no sure way out: it is wrong or raises under jacrev and jacrev_jacrev",
            "safe",
        ),
        (FALLBACK_WARNING.replace("histc", "mkldnn_rnn_layer"), "about speed", "mkldnn.flags"),
        (
            FALLBACK_WARNING.replace("histc", "_scaled_dot_product_flash_attention_for_cpu"),
            "SDPBackend.MATH",
            "not recorded",
        ),
    ],
)
def test_the_answer_is_about_what_has_failed(answer, pasted, says, omits):
    assert says in answer(pasted) and omits not in answer(pasted)


@pytest.mark.parametrize(
    ("question", "setting", "says", "omits"),
    [
        ("matrix_exp", Setting("2.13", "bfloat16"), "is safe under vmap.", "vmap_grad."),
        ("nn.LazyLinear", Setting("2.13", "float64"), "can be refused", "use is safe"),
        ("nn.LazyLinear", Setting("2.13", "float64", rules=True), "can be refused", "use is safe"),
        ("nn.AdaptiveLogSoftmaxWithLoss", Setting("2.13"), "`log_prob`", "use is safe"),
        ("nn.BatchNorm2d", Setting("2.13", "float64", rules=True), "not swept", "training mode"),
        ("half-matrix-exp", Setting("2.13"), "for float16 and bfloat16", "for float16;"),
        ("rule-broadcasts", Setting("2.13"), "but not all of it in float32", "repairs it."),
        ("histc", Setting("2.13", rules=True), "on cpu: vmap loops", "float32 on cpu: vmap"),
    ],
)
def test_it_claims_no_more_than_the_record_shows(question, setting, says, omits):
    text = "\n".join(Lookup(Store(SHIPPED), setting).answer(question))
    assert says in text and omits not in text


def test_a_message_can_be_piped_in(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FALLBACK_WARNING.encode())))
    assert "aten::histc: in stock torch" in cli("lookup")[1]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("F.grid_sampel", "did you mean F.grid_sample"),
        ("torch.cond", "did you mean torch.linalg.cond"),
        ("nn.LTSM", "did you mean nn.LSTM"),
        ("aten::lstm.inptu", "aten::lstm"),
        ("no batching rule for torchvision::nms. Please file", "not one of torch's own ops"),
        ("KeyError: something went wrong in my own code", "names no op of torch"),
        ("no-such", "unknown name 'no-such'"),
        ("Tensor.share_memory_", "To test your own call"),
        ("RuntimeError: got torch.long of torch.Size([2])", "names no op of torch"),
        (" ", "give a name"),
    ],
)
def test_an_unknown_name_is_bad_usage(cli, question, message):
    status, out, err = cli("lookup", question)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
