"""Runs `llama` as a user does: in this process, which is quick, or as a program of its own."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from llama_wizard.wizard.cli import main
from support.processes import HANG_SECONDS

PROGRAM = (sys.executable, "-m", "llama_wizard")
FRANCE = "What is the capital of France?"
VECTOR_FP8 = re.compile(r"Running in fp8 .* on the CPU \(\d+ threads?, kernel (amx|avx|neon)\S*\), with \d+ MiB")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def expect(self, code):
        assert self.code == code, self.err
        assert "Traceback" not in self.err and "bug of its own" not in self.err, self.err
        return self

    def json(self):
        return json.loads(self.out)


def lines(*answers):
    return "".join(f"{answer}\n" for answer in answers)


def llama(*arguments, stdin="", code=0):
    raw = stdin.encode() if isinstance(stdin, str) else stdin
    out, err = io.StringIO(), io.StringIO()
    streams = mock.patch.multiple(sys, argv=["llama", *map(str, arguments)], stdin=io.TextIOWrapper(io.BytesIO(raw)))
    status = 0
    with streams, redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    return Result(status, out.getvalue(), err.getvalue()).expect(code)


def environment(**changes):
    """As in a user's shell, output is buffered. GPUs are hidden, so that the kernel is the CPU's."""
    kept = {key: value for key, value in os.environ.items() if key not in ("PYTHONUNBUFFERED", "PYTHONPATH")}
    return {**kept, "CUDA_VISIBLE_DEVICES": "", **{key: str(value) for key, value in changes.items()}}


def spawn(*arguments, stdin="", code=0, env=None, program=PROGRAM, cwd=None):
    done = subprocess.run(
        [*program, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=env or environment(),
        cwd=cwd,
        timeout=HANG_SECONDS,
    )
    return Result(done.returncode, done.stdout, done.stderr).expect(code)
