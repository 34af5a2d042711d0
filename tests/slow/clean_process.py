"""Runs each script from stdin in a fork of a process that has only imported torch."""

import json
import os
import sys
import traceback

import torch._dynamo  # torch.func.grad imports it, which would take each script seconds


def run(script):
    ending = {"error": None, "line": ""}
    try:
        exec(compile(script, "<script>", "exec"), {"__name__": "__main__"})
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == "<script>"]
        line = script.splitlines()[frames[0].lineno - 1] if frames else ""
        ending = {"error": type(error).__name__, "line": line, "message": str(error)[:300]}
    return ending


torch.set_num_threads(1)
replies = os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
for request in sys.stdin:
    if os.fork() == 0:
        print(json.dumps({**run(json.loads(request)), "signal": None}), file=replies, flush=True)
        os._exit(0)
    if killer := os.WTERMSIG(os.wait()[1]):
        print(json.dumps({"error": None, "line": "", "signal": killer}), file=replies, flush=True)
