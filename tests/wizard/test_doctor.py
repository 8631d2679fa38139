import shutil
import sys

import pytest

from llama_wizard import hardware, installed_torch
from llama_wizard.hardware import Gpu
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.wizard.doctor.model import _measure_memory
from support.cli import llama, spawn
from support.fake_hub import unreachable_hub
from support.models import SMOL, edit_json


def checks(report):
    return {check["check"]: (check["status"], check["detail"]) for check in report["checks"]}


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only programs on the PATH, so that no real container engine is asked."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for variable in ("MAMBA_EXE", "CONDA_EXE"):
        monkeypatch.delenv(variable, raising=False)
    return folder


@pytest.mark.slow
def test_a_healthy_machine_passes_with_its_optional_tools_named(tools, fake_hub, tiny_llama):
    (tools / "micromamba").write_text("#!/bin/sh\necho 2.3.4\n")
    (tools / "micromamba").chmod(0o755)
    fake_hub.publish(SMOL, tiny_llama)
    env = {**fake_hub.env, "PATH": str(tools), "MAMBA_EXE": "", "CONDA_EXE": ""}
    gpu_report = spawn("doctor", "--json", env=env).json()
    found = checks(gpu_report)
    assert gpu_report["ok"] and found["Conda"] == ("ok", "micromamba 2.3.4") and found["Container"][0] == "warn"
    assert {found[name][0] for name in ("torch", "C kernels", "cpu", "Hub")} == {"ok"}


def test_each_fault_is_named_and_hides_no_other(tools, tmp_path, monkeypatch):
    (tmp_path / "broken" / "torch").mkdir(parents=True)
    (tmp_path / "broken" / "torch" / "__init__.py").write_text("raise OSError('libcudart.so.13: no such file')")
    (tmp_path / "file").touch()
    with unreachable_hub(tmp_path) as env:
        changes = {"PYTHONPATH": str(tmp_path / "broken"), "LLAMA_WIZARD_HOME": str(tmp_path / "file" / "home")}
        text = spawn("doctor", env={**env, **changes, library.ISA_VARIABLE: "sse1"}, code=3).out
    for fault in ("libcudart.so.13", "can't run", "Can't reach the Hub", "Set LLAMA_WIZARD_HOME", "3 checks failed"):
        assert fault in text


def test_every_gpu_check_is_printed(tools, monkeypatch):
    from huggingface_hub import constants

    from llama_wizard.providers.reference.loading import gpu_report

    rows = [
        gpu_report.Check("cuda:0", "attention", True, "error 1e-3"),
        gpu_report.Check("cuda:1", "matmul", False, "[red]NaN"),
    ]
    monkeypatch.setattr(gpu_report, "check_devices", lambda: rows)
    monkeypatch.setattr(gpu_report, "check_device", lambda device: [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    printed = [" ".join(line.split()) for line in llama("doctor", code=3).out.splitlines()]
    assert {"ok cuda:0 attention: error 1e-3", "fail cuda:1 matmul: [red]NaN"} <= set(printed)


def test_a_card_that_torch_cannot_use_fails_with_the_command_and_docker_lacks_buildx(tools, monkeypatch):
    from huggingface_hub import constants

    from llama_wizard.wizard.doctor import machine

    cards = [Gpu("A10", (8, 6), 2**34, driver="550.54"), Gpu("780M", (11, 0), 2**32, platform="rocm")]
    monkeypatch.setattr(hardware, "gpus", lambda: cards)
    monkeypatch.setattr(installed_torch, "find", lambda: installed_torch.InstalledTorch("2.13.0", "", "cuda", (13, 0)))
    monkeypatch.setattr(machine, "_torch_and_kernels", list)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tools / "docker").write_text('#!/bin/sh\necho Docker version 28.2.2; [ "$1" != buildx ]\n')
    (tools / "docker").chmod(0o755)
    report = llama("doctor", "--json", code=3).json()
    card, graphics = (check for check in report["checks"] if check["check"] == "GPU")
    assert (card["status"], graphics["status"]) == ("fail", "skip")
    assert "runs only CUDA 12" in card["detail"] and "pip install" in card["detail"] and "/cu126" in card["detail"]
    assert "docker-buildx" in checks(report)["Container"][1]


def test_of_two_equal_cards_the_one_in_use_is_measured(monkeypatch):
    before, after = ([Gpu("NVIDIA L4", (8, 9), free * 2**30) for free in cards] for cards in ((20, 20), (20, 17)))
    planner = Planner(Machine(None, 2**36, 8, "avx2", tuple(before)))
    plan = planner.plan(ReferenceConfig(model=SMOL, device="cuda:1"))
    monkeypatch.setattr(hardware, "gpus", lambda: after)
    assert _measure_memory(None, plan) == 3 * 2**30


@pytest.mark.skipif(sys.platform == "win32", reason="The peak is not read there.")
@pytest.mark.slow
def test_a_real_model_passes_and_is_set_beside_its_plan(smol_folder):
    planned = llama("plan", SMOL, "--max-seq-len", 256, "--device", "cpu", "--json").json()
    gpu_report = spawn("doctor", SMOL, "--max-seq-len", 256, "--device", "cpu", "--json").json()
    assert {checks(gpu_report)[name][0] for name in ("Template", "End tokens", "Streaming")} == {"ok"}
    assert gpu_report["kv_cache_full"] and gpu_report["predicted"]["memory_bytes"] == planned["memory"]["total_bytes"]
    assert gpu_report["measured"]["memory_bytes"] == pytest.approx(planned["memory"]["total_bytes"], rel=0.3)
    assert gpu_report["measured"]["decode_tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("template", "code", "reason"),
    [
        ("{{ messages[-1].content }}", 1, "it leaves out a message of role user"),
        ("{{ raise_exception('no chats') }}", 1, "no chats"),
        (None, 0, "There is none, so it continues text"),
    ],
)
def test_a_bad_template_is_found(tiny_llama, tmp_path, template, code, reason):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    printed = llama("doctor", folder, code=code).out
    assert reason in printed and "PREDICTED" in printed


def test_a_model_that_never_stops_fails(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token="")
    assert "had not ended after 256 tokens" in checks(llama("doctor", folder, "--json", code=1).json())["End tokens"][1]
