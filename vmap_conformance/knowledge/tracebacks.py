"""Reads a pasted traceback, as Python, IPython, rich or pytest print it."""

import ast
import re
from typing import NamedTuple

# What comes before a frame's line of code. Python may mark the failing call in the next line.
_FRAME = re.compile(
    r'(?:File "(?P<file>[^"\n]*)", line \d+(?:, in \S+)?|^ *-+> *\d+|❱ *\d+|^>(?=  ))'
    r'(?:[ \t]*\n)?(?P<code>(?!\s*(?:File "|[\w.]+Error: ))[^\n]*)?(?:\n(?P<marks> *[~^]+ *$))?',
    re.MULTILINE,
)
_ERROR = re.compile(r"\b[\w.]*(?:Error|Exception|Warning): ")
_CALL = re.compile(r"(\b[A-Za-z_][\w.]*|\.\w+)\(")

# The status page applies these as they are, so keep them valid in JavaScript.
TRACEBACK = r"Traceback \(most recent call last\)"
OF_A_TRANSFORM = (
    r"functorch|vmap|batched|batch(ing)?.rule|jac(rev|fwd|obian)|hessian|[jv][vj]p|forward.?(AD|mode)"
    r"|torch\.func|functional_call|\bgrad(_and_value)?\("
)


class Pasted(NamedTuple):
    message: str  # on one line, without the frames before it
    calls: tuple[str, ...]  # what the innermost frame calls, such as `F.linear` or `+=`


def without_earlier_output(text: str) -> str:
    """What a program printed before it died, such as a warning, is not the cause."""
    start = re.search(TRACEBACK, text)
    return text[start.start() :] if start else text


def shows_no_transform(text: str) -> bool:
    """Whether it is a whole traceback, with no trace of a transform in its frames or message."""
    return bool(re.search(TRACEBACK, text)) and not re.search(OF_A_TRANSFORM, text, re.IGNORECASE)


def read_pasted(text: str) -> Pasted:
    frames = [frame for frame in _FRAME.finditer(text) if not _is_ours(frame["file"] or "")]
    if not frames:
        return Pasted(" ".join(text.split()), ())
    last = frames[-1]
    error = _ERROR.search(text, last.start())
    code = _ERROR.split(last["code"] or "")[0]
    if marks := last["marks"]:
        code = code[len(marks) - len(marks.lstrip()) : len(marks.rstrip())]
    message = text[error.start() if error else last.end() :]
    operator = _outermost_operator(code.strip())
    return Pasted(" ".join(message.split()), (operator,) if operator else (*_CALL.findall(code),))


def _outermost_operator(code: str) -> str:
    """`+=` for `total += x.sum()`, where it is not `sum` that has failed."""
    try:
        (statement,) = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ""
    match statement:
        case ast.AugAssign(left, _, right) | ast.Expr(ast.BinOp(left, _, right)):
            return code.encode()[left.end_col_offset : right.col_offset].decode().strip("() ")
    return ""


def _is_ours(file: str) -> bool:
    """The rules pass torch's errors on, from frames of their own."""
    return bool(re.search(r"[/\\]batch_rules[/\\]", file))
