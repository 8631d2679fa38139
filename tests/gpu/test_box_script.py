import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from support.engine import FP8, run_on
from support.gpu import H100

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
    # The tests have just run, so a few are enough to show that every file can. One process imports torch only once.
    tests = ["test_backend.py"]
    others = [f"tests/gpu/test_{name}.py" for name in ("products", "attention", "experts", "recurrent", "sampling")]
    selection = [*others, "-k", "bf16_weights or 3-1-24 or timed_once"]
    program = f"import gpu_check; gpu_check.TESTS = {tests}; gpu_check.PYTEST += {selection}; exit(gpu_check.main())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path, SCRIPTS]))}
    command = [sys.executable, "-c", program, "--rehearse", "--batch", "2", "--answer-tokens", "4"]
    command += ["--output", "kept"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout
    assert len(re.findall(r"\| [\d.]+ GB \| \d+ \| \d+% \| \d+ \|", done.stdout)) == 3
    assert done.stdout.index("at batch 1: ") < done.stdout.index(" passed")
    assert json.loads((tmp_path / "kept/figures.json").read_text())[f"{FP8}, tokens a second at batch 1"] > 0
    stages = ["ms to prefill", "top_p and logprobs", "against plain torch", "mixture, tok", "hybrid, tok", "offload"]
    assert sorted(stages, key=done.stdout.index) == stages
    assert len(list((tmp_path / "kept").glob("*.log"))) == len(tests) + 1


def test_a_failed_self_check_ends_the_benchmark_with_an_error(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS.parent)
    from benchmarks import gpu, gpu_stages

    def failing_backend(decision, threads, warn):
        warn("triton-attention failed its self-check")
        return TorchBackend("cpu")

    monkeypatch.setattr(gpu_stages, "make_backend", failing_backend)
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", "--batch", "1", "--answer-tokens", "1"])
    with pytest.raises(SystemExit, match="triton-attention failed its self-check"):
        gpu.main()


@pytest.mark.slow
def test_the_benchmark_sets_each_offloaded_model_against_the_whole_one(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS.parent)
    from benchmarks import gpu_models, gpu_stages

    run_on(monkeypatch, TorchBackend(torch.device("cpu")), replace(H100, free_bytes=2**36))
    monkeypatch.setattr(gpu_stages, "SHORT_ANSWER", 2)
    stages = gpu_stages.Stages(torch.device("cpu"), gpu_stages.Figures(tmp_path / "figures.json"), 1, 1)
    stages.offloaded(gpu_models.OFFLOADED | gpu_models.TINY)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(0 < figures[f"offload {split}, error against the whole"] < 0.05 for split in ("experts", 1))
