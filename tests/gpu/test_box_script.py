import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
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
    # The tests have just run, so a few are enough to show that every file can.
    tests = ["test_products.py -k bf16", "test_attention.py -k 3-1-24", "test_backend.py -k timed_once"]
    program = f"import gpu_check; gpu_check.TESTS = {tests}; raise SystemExit(gpu_check.main())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, SCRIPTS]))}
    command = [sys.executable, "-c", program, "--rehearse", "--batch", "2", "--answer-tokens", "4"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"\d+ passed", done.stdout)) == len(tests)
    assert len(re.findall(r"\| [\d.]+ GB \| \d+ \| \d+% \| \d+ \|", done.stdout)) == 3
