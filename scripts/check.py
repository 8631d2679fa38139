"""Installs everything into .venv if need be, then runs the linters and the tests.

`--all` adds the slow tests. Other arguments go to pytest.
"""

import subprocess
import sys

from bootstrap import BIN, ROOT, ensure_installed

ensure_installed(development=True)
arguments = [argument for argument in sys.argv[1:] if argument != "--all"]
selection = [] if "--all" in sys.argv else ["-m", "not slow"]
checks = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["lint-imports", "--no-logo"],
    ["pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder", *selection, *arguments],
]
failed = [name for name, *options in checks if subprocess.call([str(BIN / name), *options], cwd=ROOT)]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
