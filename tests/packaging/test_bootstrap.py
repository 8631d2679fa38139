"""The README's set-up, as it starts on other systems. With -S, Python sees no installed package."""

import ast
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run_as(system, code, folder):
    prelude = f"""
import pathlib, platform, shutil, sys, sysconfig, tempfile, bootstrap
sysconfig.get_config_vars()
sys.platform, platform.system, platform.machine = {system[0]!r}, lambda: {system[1]!r}, lambda: "arm64"
bootstrap.VENV = pathlib.Path({str(folder)!r})
bootstrap.BIN, bootstrap.STAMP = bootstrap.VENV / "bin", bootstrap.VENV / "stamp"
"""
    return subprocess.run([sys.executable, "-S", "-c", prelude + code], cwd=SCRIPTS, capture_output=True, text=True)


def test_windows_is_sent_to_wsl_before_anything_is_made(tmp_path):
    answer = run_as(("win32", "Windows"), "bootstrap.ensure_installed(False)", tmp_path / "venv")
    assert answer.returncode == 3 and "WSL 2" in answer.stderr and not list(tmp_path.iterdir())


def test_a_mac_chooses_torch_with_nothing_installed(tmp_path):
    (tmp_path / "lib/python3.12/site-packages").mkdir(parents=True)
    answer = run_as(("darwin", "Darwin"), "bootstrap._import_core(); print(bootstrap._choose_torch().build)", tmp_path)
    assert answer.stdout == "default\n", answer.stderr


def test_an_old_python_can_parse_its_way_to_the_refusal():
    for name in ("bootstrap.py", "llama.py", "check.py"):
        assert ast.parse((SCRIPTS / name).read_text(), feature_version=(3, 6)).body
