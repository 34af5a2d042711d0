"""What stands behind the transforms' common errors, and what to do. `check` and `lookup` read it.

One message can have several causes, which the frames of the traceback tell apart. The status page
applies these regular expressions as they are, so keep them valid in JavaScript.
"""

import re

from vmap_conformance.knowledge.issue import OUR_VMAP, THE_RULES, Obstacle


class Pitfall(Obstacle, kw_only=True):
    # {a part of the message: what the frames must show, or "" for anything}
    signs: dict[str, str]
    names: str = "(?!)"  # what a user may call it
    refused_under: tuple[str, ...] = ()  # the checks in which an op of such a name raises

    def is_quoted_in(self, text: str) -> bool:
        return any(_has(text, m) and _has(text, frames) for m, frames in self.signs.items())

    def is_traced_in(self, text: str) -> bool:
        """Whether the frames point to it, so that other causes of its message are ruled out."""
        return any(f and _has(text, m) and _has(text, f) for m, f in self.signs.items())

    def is_named(self, name: str) -> bool:
        """`name` may have a namespace before it, and arguments after it."""
        pattern = rf"(?:[\w.]*\.)?(?:{self.names})(?:\(.*)?"
        return bool(re.fullmatch(pattern, name, re.IGNORECASE))


def _has(text: str, pattern: str) -> bool:
    return bool(re.search(pattern, text, re.IGNORECASE))


_OLD_FUNCTION = "must override the setup_context|does not have vmap support"
_NO_STORAGE = "Cannot access (data pointer|storage) of|tensor has no storage"
_READS_DATA = "accessing `data` under vmap"
_SAVED_HOOKS = "support saved tensor hooks"
_ESCAPED = (
    "may have escaped|escaped\\?|maybe_layer.has_value|level.has_value|batched.level\\(\\) <="
)
_CAPTURED = "would mutate a captured Tensor"
_NO_FORMULA = "(forward AD with|derivative for|not implemented for) '?(aten::)?"
_BRANCHES = r"data-dependent|calling \.item\(\)"
_SHARED_STATISTICS = "Batch norm got a batched tensor"
_IN_AN_RNN = r"nn.(utils|modules).rnn\b|torch\.(gru|lstm|rnn_(tanh|relu)|_pa\w+_sequence)\b"

# If a text fits several, the first one counts.
PITFALLS = (
    Pitfall(
        id="checkpoint",
        summary="Activation checkpointing raises under `grad`, and in a backward pass after vmap.",
        workaround="Call the function directly, or for a Hugging Face model "
        "`gradient_checkpointing_disable()`; vmap's `chunk_size` also saves memory.",
        with_rules=THE_RULES,
        signs={
            _OLD_FUNCTION: "CheckpointFunction|_NoopSaveInputs",
            f"{_SAVED_HOOKS}|{_ESCAPED}": "utils.checkpoint|CheckpointFunction",
            "CheckpointError": "",
        },
        names=r"((gradient|activation)[ _])?checkpoint(s|ing)?(_sequential|_enable)?",
    ),
    Pitfall(
        id="backward-hook",
        summary="A module's backward hook raises under `grad`, and vmap alone drops it in silence.",
        workaround="Remove the module's backward hook, with the handle that registering it "
        "returned; libraries such as Opacus add such hooks.",
        with_rules=THE_RULES,
        signs={_OLD_FUNCTION: "BackwardHook|setup_(in|out)put_hook"},
        names=r"(register_)?(module_)?(full[ _])?(backward[ _])?(pre[ _])?hooks?",
    ),
    Pitfall(
        id="custom-op",
        summary="`torch.func` cannot differentiate a custom op through its `register_autograd`.",
        workaround="Wrap the op in an `autograd.Function` with `setup_context`; for vmap, give "
        "the op a rule with `torch.library.register_vmap`.",
        with_rules=THE_RULES,
        signs={_OLD_FUNCTION: "_library.autograd"},
        names=r"custom[ _]op(erator)?s?|register_(autograd|vmap)",
    ),
    Pitfall(
        id="compiled-inside",
        summary="A function that `torch.compile` has compiled can raise inside a transform.",
        workaround="Compile the outermost transform, as in `torch.compile(vmap(grad(f)))`, and "
        "nothing inside it.",
        signs={
            f"{_OLD_FUNCTION}|{_NO_STORAGE}": "CompiledFunction|runtime_wrappers|torchinductor",
            "Calling torch.func.\\w+.compiled_fn|functorch tracing attempt": "",
            "aot_autograd does not currently support double backward": "",
        },
        names="compile|dynamo|inductor",
    ),
    Pitfall(
        id="parallel-wrapper",
        summary="`DataParallel` and `DistributedDataParallel` do not work inside a transform.",
        workaround="Pass the wrapper's `.module` to `functional_call`, and combine the gradients "
        "of the devices yourself.",
        signs={"can't be used with nn.DataParallel": "", _OLD_FUNCTION: "nn.parallel|_DDPSink"},
        names="(Distributed)?DataParallel|ddp",
    ),
    Pitfall(
        id="torchs-function",
        summary="This layer of torch's calls an `autograd.Function` that `torch.func` cannot run.",
        workaround="Replace the layer: `SyncBatchNorm` by `GroupNorm`, and `CrossMapLRN2d` by "
        "the similar `LocalResponseNorm`.",
        signs={_OLD_FUNCTION: "Sync_?Batch_?Norm|Cross_?Map_?LRN2d"},
        names="CrossMapLRN2d",
    ),
    Pitfall(
        id="legacy-vmap",
        summary="`vectorize=True` and `is_grads_batched=True` use an older vmap with fewer rules.",
        workaround="Use `torch.func.jacrev` or `hessian`, or `torch.vmap` of `autograd.grad`.",
        signs={"Batching rule not implemented": "_vmap_internals", "legacy vmap prototype": ""},
        names="vectorize",
    ),
    Pitfall(
        id="torchscript",
        summary="TorchScript (`torch.jit`) does not work with the transforms. A scripted function "
        "may even run twice, and raise once it has been optimised.",
        workaround="Use the Python function or module; `PYTORCH_JIT=0` turns scripting off.",
        signs={
            f"{_READS_DATA}|{_NO_STORAGE}|INTERNAL ASSERT": "TorchScript",
            "can't be used with Jitted modules": "",
        },
        names=r"TorchScript|jit(\.\w+)?|ScriptModule",
    ),
    Pitfall(
        id="fused-rnn",
        summary="For some dtypes and devices, an RNN takes a fused kernel of oneDNN or cuDNN that "
        "lacks forward mode, higher derivatives or a batching rule.",
        workaround="Run it under `torch.backends.mkldnn.flags(enabled=False)`, or the same for "
        "`cudnn`; vmap also needs the RNN written as a loop over its cell.",
        signs={
            f"{_NO_FORMULA}_?(mkldnn|cudnn|miopen)_rnn|Double backwards is not supported for": "",
            _NO_STORAGE: "flatten_parameters",
        },
        names=r"(aten::)?_?(cudnn|miopen)_rnn\w*",
    ),
    Pitfall(
        id="packed-sequence",
        summary="Packing, and an RNN on a packed sequence, read memory that a transform hides. "
        "So do the RNN kernels of cuDNN, which `torch.backends.cudnn.flags` can turn off.",
        workaround="Run the RNN on the padded batch, and mask its output by the lengths.",
        with_rules=THE_RULES,
        signs={
            rf"{_NO_STORAGE}|calling \.item\(\)": _IN_AN_RNN,
            f"{_NO_FORMULA}_pa(ck_padded|d_packed)": "",
        },
        names=r"pack(ing|ed)?([ _]?(padded_)?sequences?)?|(pad_packed|unpack)_sequence",
    ),
    Pitfall(
        id="fused-attention",
        summary="The fused attention kernels lack forward mode, second derivatives or a vmap rule.",
        workaround="Run the model under `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, and "
        "call `torch.backends.mha.set_fastpath_enabled(False)`.",
        signs={
            f"({_NO_FORMULA}|rule for aten::)_(scaled_dot_product|flash_att|efficient_att"
            "|native_multi_head|transformer_encoder)": "",
            "attn_bias: wrong shape|attn_bias is not correctly aligned|LSE is not correctly": "",
        },
        names=r"(flash|efficient)[ _-]?attention|sdpa_kernel|SDPBackend",
    ),
    Pitfall(
        id="causal-mask-test",
        summary="A stack of Transformer layers reads its attention mask to see whether that is "
        "causal, which vmap refuses if the mask is batched.",
        workaround="Pass `is_causal=False`, or for a decoder `tgt_is_causal=False`.",
        with_rules=OUR_VMAP,
        signs={_BRANCHES: "_detect_is_causal_mask"},
        names="Transformer(Encoder|Decoder)?",
    ),
    Pitfall(
        id="adaptive-softmax",
        summary="An adaptive softmax sorts the rows by their targets, which vmap refuses.",
        workaround="Call its `log_prob`, and `gather` the targets from that.",
        with_rules=OUR_VMAP,
        signs={f"dynamic shape|{_BRANCHES}": "modules.adaptive"},
        names="AdaptiveLogSoftmaxWithLoss",
        refused_under=("vmap", "vmap_grad"),
    ),
    Pitfall(
        id="embedding-max-norm",
        summary="With `max_norm`, an embedding rescales its shared table in place, which vmap "
        "refuses.",
        workaround="Leave out `max_norm`, and call `renorm` on the rows that it returns.",
        with_rules=OUR_VMAP,
        signs={"vmap: (aten::)?embedding_renorm_": ""},
        names="Embedding(Bag)?|max_norm",
    ),
    Pitfall(
        id="instance-norm-statistics",
        summary="If it tracks running statistics, an instance norm updates them in place in "
        "training mode. vmap refuses that if the lanes share these buffers.",
        workaround="Make it with `track_running_stats=False`, or call `.eval()`.",
        with_rules=THE_RULES,
        signs={_SHARED_STATISTICS: "instance_?norm"},
        names=r"(Lazy)?InstanceNorm(\dd)?",
    ),
    Pitfall(
        id="batch-norm-training",
        summary="In training mode, batch norm updates its running statistics in place. vmap "
        "refuses that if the lanes share these buffers, and `grad` if the function captures them.",
        workaround="Call `.eval()`, use GroupNorm, or set `track_running_stats=False`, as "
        "`torch.func.replace_all_batch_norm_modules_(model)` does; `grad` alone also works "
        "if the buffers are passed in as arguments.",
        with_rules=THE_RULES,
        signs={_SHARED_STATISTICS: "", _CAPTURED: "batch_?norm|num_batches_tracked"},
        names=r"(Lazy|Sync)?BatchNorm(\dd)?",
        refused_under=("vmap", "grad", "vmap_grad"),
    ),
    Pitfall(
        id="lazy-module",
        summary="A lazy module makes its parameters in its first call. Inside a transform, that "
        "call raises or crashes.",
        workaround="Call the model once outside the transform.",
        signs={"randomness error mode|uninitialized parameter": "initialize_parameters|lazy\\.py"},
        names=r"Lazy\w+",
        refused_under=("vmap", "grad", "vmap_grad"),
    ),
    Pitfall(
        id="random-fill",
        summary="A tensor that the lanes share is filled in place with random numbers, as "
        "`rsample` of a distribution does, so the lanes cannot get different ones.",
        workaround="Draw out of place, as in `mean + std * torch.randn_like(mean)`.",
        with_rules=THE_RULES,
        signs={"different inplace randomness": ""},
    ),
    Pitfall(
        id="same-draws-of-a-batch",
        summary='Under `randomness="same"`, a random op cannot take a batched tensor.',
        workaround="Draw from its shape alone, as in `torch.rand(p.shape) < p`.",
        signs={"same randomness with a batched tensor": ""},
    ),
    Pitfall(
        id="distribution-checks",
        summary="Some distributions validate their arguments with a branch, which vmap refuses.",
        workaround="Make the distribution with `validate_args=False`.",
        with_rules=OUR_VMAP,
        signs={_BRANCHES: r"torch.distributions.\w+\.py"},
        names=r"distributions(\.\w+)*",
    ),
    Pitfall(
        id="function-without-vmap",
        summary="An `autograd.Function` needs `setup_context`, and for vmap also a rule.",
        workaround="If its methods are torch code that reads no values, set `generate_vmap_rule = "
        "True` on it; if they call NumPy or an extension, write its `vmap` staticmethod.",
        with_rules=OUR_VMAP,
        signs={"does not have vmap support|must either override the vmap staticmethod": ""},
        names=r"(autograd\.)Function|custom function|generate_vmap_rule|setup_context",
    ),
    Pitfall(
        id="function-without-jvp",
        summary="The `autograd.Function` has no formula for forward mode.",
        workaround="Give the autograd.Function a `jvp` staticmethod, or use `jacrev`.",
        signs={"must implement the jvp function|jvp is not implemented for the c\\+\\+": ""},
    ),
    Pitfall(
        id="data-attribute",
        summary="The function uses `.data`, which would go around the transform.",
        workaround="Read `x.detach()` in place of `x.data`, and set parameters with "
        "`functional_call`.",
        signs={f"{_READS_DATA}|mutating directly with `.data`": ""},
    ),
    Pitfall(
        id="no-storage",
        summary="Inside a transform a tensor has no memory of its own. So `.numpy()`, `.tolist()`, "
        "`deepcopy`, packed sequences and the kernels of C++ or Triton extensions cannot read it.",
        workaround="Use torch's ops, or put the call in an `autograd.Function` with "
        "`setup_context` and a `vmap` staticmethod, whose `forward` gets plain tensors.",
        signs={f"{_NO_STORAGE}|cannot use C.. torch::autograd::Function": ""},
        names="numpy|tolist|data_ptr|deepcopy|triton",
    ),
    Pitfall(
        id="escaped-tensor",
        summary="A tensor escaped from a vmap that has ended, as through a list, a cache, an "
        "attribute of a module or a checkpoint.",
        workaround="Return the tensor from the mapped function, and store it afterwards.",
        signs={_ESCAPED: ""},
    ),
    Pitfall(
        id="mixed-precision",
        summary="An op got two floating dtypes. Under autocast, some batching rules mix them "
        "where the plain op does not, as for a norm after a `Linear`.",
        workaround="Cast the operands to one dtype yourself, as in `norm(x.float())`.",
        with_rules="If a plain loop works, `with batch_rules.enabled():` also repairs it.",
        signs={
            r"(expected scalar type|same dtype|Input type|mixed dtype).{0,80}(Half|BFloat16)"
            "|at::autocast::prioritize|mixed dtype \\(CPU\\)": ""
        },
        names="autocast|amp|mixed[ -]precision",
    ),
    Pitfall(
        id="sparse",
        summary="Sparse tensors, and the sparse gradients of an embedding, mostly raise under the "
        "transforms.",
        workaround="Make the matrix dense with `to_dense()` outside the function, and give an "
        "embedding `sparse=False`.",
        with_rules="For a product with a constant sparse matrix, `with batch_rules.enabled():` "
        "also repairs it.",
        signs={
            r"unsupported for Sparse|Sparse \w+ tensors do not have|from the 'Sparse\w+' backend"
            r"|not (implemented|supported) for sparse|Sparse\w*TensorImpl|got Sparse": ""
        },
        names=r"Embedding(Bag)?|sparse([ _](tensors?|matrix|c[os][or]_tensor))?",
    ),
    Pitfall(
        id="out-of-memory",
        summary="vmap holds the intermediate values of all lanes at once. A Jacobian has a lane "
        "for each output or input, and per-sample gradients a copy of the parameters for each.",
        workaround="Pass `chunk_size` to `vmap` or `jacrev`, and run under `torch.no_grad()` if "
        "you need no `backward()` of the result.",
        signs={"out of memory|can't allocate memory|not enough memory|bad_alloc|MemoryError": ""},
        names="oom|memory|chunk_size",
    ),
    Pitfall(
        id="requires-grad-hidden",
        summary="A batched tensor says `requires_grad=False`, so `torch.autograd.grad`, "
        "`register_hook` and `retain_grad` reject it. Outside vmap, it has no graph.",
        workaround="Take the derivative with `torch.func.grad` or `vjp` inside the vmap.",
        signs={
            "does not require grad and does not have a grad_fn|can't retain_grad on Tensor"
            "|register a hook on a tensor that doesn't require|called inside torch.vmap"
            "|One of the differentiated Tensors does not require grad": ""
        },
        names=r"autograd\.(grad|functional[\w.]*)|retain_grad|requires_grad_?",
    ),
    Pitfall(
        id="view-of-a-batch",
        summary="`view` needs fitting strides, and under vmap they can differ from a loop's.",
        workaround="Call `reshape` in place of `view`, or `contiguous()` before the failing op.",
        signs={"view size is not compatible with input": ""},
    ),
    Pitfall(
        id="overwritten-for-backward",
        summary="An in-place op has overwritten a tensor that the backward pass needs.",
        workaround="Use the out-of-place op, or `clone()` the tensor first; "
        "`torch.autograd.detect_anomaly()` names the op that needs it.",
        signs={"modified by an inplace operation": ""},
    ),
    Pitfall(
        id="inference-mode",
        summary="A tensor that was made under `torch.inference_mode()` cannot be differentiated.",
        workaround="Use `torch.no_grad()` in its place, or `clone()` the tensor outside it.",
        signs={"inference tensor": ""},
        names="inference[ _]mode",
    ),
    Pitfall(
        id="memory-format",
        summary="vmap knows only the contiguous memory format, and not channels-last.",
        workaround="Leave out `memory_format`, and keep the model and its input contiguous.",
        with_rules=OUR_VMAP,
        signs={r"inside (of )?vmap for memory_format|NYI: Tensor\.\w+\(.{0,20}memory_format": ""},
        names="channels[ _-]last|memory_format",
    ),
    Pitfall(
        id="one-hot-classes",
        summary="Without `num_classes`, the shape of `one_hot` depends on a tensor's values.",
        workaround="Pass `num_classes`.",
        signs={"explicit positive num_classes": ""},
    ),
    Pitfall(
        id="one-hot-checks",
        summary="Under `grad`, `one_hot` reads its labels to validate them, which vmap refuses.",
        workaround="Write it as `labels[..., None] == torch.arange(num_classes)`.",
        with_rules=OUR_VMAP,
        signs={r"either \(1\) calling \.item\(\)": r"one_hot(?!.*\.item\(.*Error: )"},
    ),
    Pitfall(
        id="write-too-large",
        summary="The result of an in-place op is larger than the tensor that it writes to. If a "
        "plain loop works, a batch is written into a tensor that the lanes share.",
        workaround="Use the out-of-place op, or make that tensor by `new_zeros` of a batched one. "
        "For an RNN, that tensor is the initial state.",
        with_rules=OUR_VMAP,
        signs={"doesn't match the broadcast shape": ""},
    ),
    Pitfall(
        id="ragged-lanes",
        summary="Tensors of different shapes were stacked. vmap's fallback loop does so if the "
        "shape of an op's result depends on the values, as that of `bincount` does.",
        workaround="Give the result one shape in all lanes, as with `minlength`.",
        signs={"stack expects each tensor to be equal size": ""},
    ),
    Pitfall(
        id="assigned-parameter",
        summary="A module takes only a `Parameter` for its weight, and a transform passes tensors.",
        workaround='Call it with `torch.func.functional_call(module, {"weight": weight}, args)`.',
        signs={"cannot assign .{1,40} as parameter": ""},
    ),
    Pitfall(
        id="out-argument",
        summary="vmap and the derivatives cannot run a call with `out=`.",
        workaround="Leave out `out=`, and use the result of the call.",
        with_rules=OUR_VMAP,
        signs={r"Batching rule not implemented for \S+[._]out\b|it is an out= function": ""},
    ),
    Pitfall(
        id="missing-batch-dim",
        summary="The layer expects a batch. If this is inside vmap, it sees one sample, without "
        "the dim that is mapped over.",
        workaround="Give the input and the target a batch dim of size one, with `unsqueeze(0)`. "
        "A batch norm has no statistics of one sample: use its running ones, with `.eval()`, "
        "or GroupNorm in its place.",
        signs={
            r"expected (2D.{0,12} .got 1|3D.{0,12} .got 2|4D.{0,12} .got 3|5D input .got 4)D"
            "|more than 1 value per channel|to match target batch_size"
            "|Expected number of channels in input to be divisible": ""
        },
    ),
    Pitfall(
        id="in-dims",
        summary="`in_dims` does not fit the arguments. vmap maps over dim 0 of every positional "
        "argument unless it is told otherwise, and those dims must have one size.",
        workaround="Give `in_dims` an entry for each argument, with `None` for whatever the lanes "
        "share, as in `in_dims=(None, 0, 0)`.",
        signs={
            "same size in the mapped dimension|in_dims is not compatible|Got in_dim="
            "|expected `in_dims` to be|at least one Tensor to vmap over|>\\): got no inputs": ""
        },
        names="in_dims?",
    ),
    Pitfall(
        id="out-dims",
        summary="`out_dims` does not fit what the function returns.",
        workaround="Give `out_dims` an entry for each output, with `None` only for one that is "
        "the same in all lanes.",
        signs={"out_dims is not compatible|`out_dims` must be|when out_dim is None": ""},
        names="out_dims?",
    ),
    Pitfall(
        id="scalar-output",
        summary="`grad` needs a function that returns one real number, as a 0-d tensor.",
        workaround="Sum the output or use `jacrev`. To return more, return `(loss, rest)` and "
        "pass `has_aux=True`.",
        signs={
            r"Expected f\(\*args\) to return a|\(output, aux\) if has_aux"
            "|implicitly created only for (real )?scalar outputs": ""
        },
        names="has_aux",
    ),
    Pitfall(
        id="differentiated-argument",
        summary="A derivative is taken with respect to the first argument, or those in `argnums`, "
        "and these must hold only floating-point tensors.",
        workaround="Choose the argument with `argnums`. For a module, pass a dict of its "
        "parameters, and call it with `functional_call`.",
        signs={
            "Thing passed to transform API must be|only Tensors of floating point.* can require"
            "|Got argnum=|argnums must be": ""
        },
        names="argnums",
    ),
    Pitfall(
        id="complex-jacobian",
        summary="`jacrev`, `jacfwd` and `hessian` take and return only real tensors.",
        workaround="Pass and return `torch.view_as_real(z)`, with `view_as_complex` inside.",
        signs={"Expected all (in|out)puts to be real but received complex": ""},
    ),
    Pitfall(
        id="jvp-arguments",
        summary="`jvp` takes a tuple of primals, and a tuple of tangents of the same shapes.",
        workaround="Write `jvp(f, (x,), (tangent,))`.",
        signs={"Expected primals (to be a tuple|and tangents to have)": ""},
    ),
    Pitfall(
        id="tied-weights",
        summary="`functional_call` got different values for parameters that are one tensor.",
        workaround="Pass `dict(model.named_parameters())`, which names a tied parameter once.",
        signs={"got multiple values for keys": ""},
        names="tied weights|tie_weights",
    ),
    Pitfall(
        id="meta-module",
        summary="An op got a tensor on the meta device, as when `functional_call` on a meta copy "
        "of a model is not given all of the model's state.",
        workaround="Pass both the parameters and the buffers, as `(params, buffers)`.",
        signs={r"(on|expected) device meta\b|two devices, .{0,12}meta|out of meta tensor": ""},
    ),
)
