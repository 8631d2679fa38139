"""Installs llama-wizard into .venv if need be, then runs `llama` with these arguments."""

import os
import sys

from bootstrap import BIN, ensure_installed

ensure_installed(development=False)
os.execv(BIN / "llama", [str(BIN / "llama"), *sys.argv[1:]])
