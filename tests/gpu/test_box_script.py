import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Our dependencies that torch, transformers and pytest don't bring, and our own installed copy.
BARE_MACHINE = """
import sys
sys.path[:] = [folder for folder in sys.path if "__editable__" not in folder]
sys.modules.update(dict.fromkeys(["fastapi", "llguidance", "platformdirs", "prometheus_client", "prompt_toolkit"]))
sys.modules.update(dict.fromkeys(["psutil", "pydantic", "pynvml", "questionary", "uvicorn", "accelerate", "peft"]))
"""


@pytest.mark.slow
def test_the_script_for_a_gpu_box_needs_no_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    script = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
    # The other tests have just run, so one of each file is enough to show that it can.
    selection = '-k "bf16_weights or 3-1-24 or not_finite or timed_once"'
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": selection}
    command = [sys.executable, script, "--rehearse", "--batch", "2", "--answer-tokens", "4"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^\d+ passed", done.stdout, re.MULTILINE)) == 4
    assert len(re.findall(r"\| [\d.]+ GB \| \d+ \| \d+% \| \d+ \|", done.stdout)) == 3
