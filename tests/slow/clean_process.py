"""Runs scripts, each in a fork of a process that has done nothing but import torch."""

import json
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager


@contextmanager
def clean_processes():
    """Yields a function from a script to how it ended: its error and line, or its signal."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-I", __file__], **pipes) as server:

        def run(script):
            print(json.dumps(script), file=server.stdin, flush=True)
            return {"error": None, "line": "", "signal": None} | json.loads(
                server.stdout.readline()
            )

        try:
            yield run
        finally:
            server.kill()  # it would never see its input end while a forked sandbox holds the pipe


def ending_of(script):
    try:
        exec(compile(script, "<script>", "exec"), {"__name__": "__main__"})
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == "<script>"]
        line = script.splitlines()[frames[0].lineno - 1] if frames else ""
        return {"error": type(error).__name__, "line": line, "message": str(error)[:300]}
    return {}


if __name__ == "__main__":
    import torch._dynamo  # torch.func.grad imports it, which would take each script seconds

    torch.set_num_threads(1)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for request in sys.stdin:
        if os.fork() == 0:
            print(json.dumps(ending_of(json.loads(request))), file=replies, flush=True)
            os._exit(0)
        if killer := os.WTERMSIG(os.wait()[1]):
            print(json.dumps({"signal": killer}), file=replies, flush=True)
