"""Installs everything into .venv if need be, then runs the linters and the tests.

`--all` adds the slow tests. Other arguments go to pytest.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bootstrap import BIN, ROOT, ensure_installed

ensure_installed(development=True)
arguments = [argument for argument in sys.argv[1:] if argument != "--all"]
selection = [] if "--all" in sys.argv else ["-m", "not slow"]
tests = ["--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder", *selection, *arguments]
linters = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports", "--no-logo"]]


def lint(command: list[str]) -> subprocess.CompletedProcess[str]:
    name, *options = command
    return subprocess.run([BIN / name, *options], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


# The linters run beside the tests. Alone, mypy's first run would leave all but one core idle for a minute.
with ThreadPoolExecutor(1) as pool:
    linted = pool.map(lint, linters)
    failed = ["pytest"] if subprocess.call([BIN / "pytest", *tests], cwd=ROOT) else []
for (name, *_), result in zip(linters, linted, strict=True):
    print(result.stdout, end="")
    failed += [name] if result.returncode else []
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
