"""Brings the many ways of writing one name to a common form."""

import re

Rewrites = list[tuple[re.Pattern[str], str]]


def _rewrites(*pairs: tuple[str, str]) -> Rewrites:
    return [(re.compile(pattern, re.IGNORECASE), result) for pattern, result in pairs]


_OPERATOR = r"([-+*/%@&|^<>=!]{1,3})"
# From a bit of code or prose to the name or the operator that it uses.
_OF_CODE = _rewrites(
    (r"^[`'\x22]+", ""),
    (r"[`'\x22,;]+$", ""),
    (r"^(?:grad_fn=)?<(\w+).*>$", r"\1"),
    (r"^(?:return |[\w.]+\s*=\s*)(?=[\w.]+\()", ""),
    (r"(?<=\w)\s*\(.*", ""),
    (r"^\w*\s*\[.*\]\s*=.*", "[]="),
    (r"^\w*\s*\[.*\]$", "[]"),
    # `x-y` and `loss - 1` are subtractions, but `layer-norm` is a name.
    (rf"^(?:\w|\w+\s|\w+(?=\W+\d+$))\s*{_OPERATOR}\s*\w+$", r"\1"),
    (r"^([a-z]+)[ -]([a-z]\w+)$", r"\1_\2"),
    (r"^([-~])\w$", r"\1"),
)
# To the form that OpInfos use, such as `nn.functional.relu`.
_OF_NAMESPACES = _rewrites(
    (r"^(?:torch\.)?(?:_?ops\.)?aten\.|^at::(?:native::)?", "aten::"),
    (r"^torch\.ops\.(\w+)\.", r"\1::"),
    (r"(::\w+)\.default$", r"\1"),
    (r"^(?:(?:torch\.)?(?:nn\.)?functional|F|torch\._C\._nn)\.", "nn.functional."),
    (r"^(?:torch\.)?(nn\.)(?:modules\.(?:\w+\.)?)?(\w+)(?:\.forward)?$", r"\1\2"),
    (r"^(?:torch\.)?(?:_VF|_C)\.|^torch\.", ""),
    (r"^(?:TensorBase|Tensor)?\.", "Tensor."),
)
REWRITES = _OF_CODE + _OF_NAMESPACES  # the page applies these too: keep them valid in JavaScript


def key_of(name: str) -> str:
    """`nn.functional.relu` for `F.relu(x)`, and `aten::relu` for `torch.ops.aten.relu.default`."""
    return key_of_glob(name_in_code(name))


def name_in_code(code: str) -> str:
    """`x.view` for `y = x.view(-1)`, and `@` for `a @ b`."""
    return _rewritten(code.strip(), _OF_CODE)


def key_of_glob(pattern: str) -> str:
    return _rewritten(pattern, _OF_NAMESPACES)


def _rewritten(text: str, rewrites: Rewrites) -> str:
    for pattern, result in rewrites:
        text = pattern.sub(result, text, count=1)
    return text


def is_glob(name: str) -> bool:
    """Python's operators, such as `*=` and `[]`, are not."""
    return bool(re.search(r"[*?\[]", name) and re.search(r"\w", name))


def last_part(key: str) -> str:
    return key.rpartition(".")[2]


def packet_of(name: str) -> str:
    """`linalg_det`, for `torch.linalg.det` and for `aten::linalg_det.out` alike."""
    if "::" in name:
        return name.partition("::")[2].partition(".")[0]
    return re.sub(r"^(torch|F|Tensor)\.", "", name).replace(".", "_")
