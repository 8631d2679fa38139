"""Installs llama-wizard into .venv if need be, then runs `llama` with these arguments."""

import os
import subprocess
import sys

from bootstrap import BIN, ensure_installed

try:
    ensure_installed(development=False)
except KeyboardInterrupt:
    sys.exit(130)
command = [str(BIN / "llama"), *sys.argv[1:]]
if os.name == "nt":
    sys.exit(subprocess.call(command))
os.execv(command[0], command)
