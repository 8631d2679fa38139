"""What is refused, and what the planner says, before any rank starts."""

import json
import shutil

import pytest
import torch

from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.parallel import devices
from support.cli import llama
from support.models import edit_json

EIGHT_B, FLAG = "llama3.1:8b", "--tensor-parallel-size"


def validate(code=2, **provider):
    result = llama("validate", "-", "--json", stdin=json.dumps({"name": "split", "provider": provider}), code=code)
    return " ".join(result.err.split()) if code else result.json()["provider"]


def plan(*arguments, code=0):
    return llama("plan", "--max-seq-len", "4k", *arguments, "--json", code=code).json()


def test_the_size_is_one_unless_it_is_set():
    assert validate(0, model=EIGHT_B)["tensor_parallel_size"] == 1
    assert validate(0, model=EIGHT_B, tensor_parallel_size="16")["tensor_parallel_size"] == 16


def test_a_size_that_cant_divide_the_model_is_refused_with_those_that_can(tiny_llama):
    assert "Choose from: 1, 2, 4, 8, 16, 32." in validate(model=EIGHT_B, tensor_parallel_size=3)
    assert "Choose from: 1, 2, 6." in validate(model=str(tiny_llama), tensor_parallel_size=3)


@pytest.mark.parametrize("size", [0, -2, 1.5, "two", True, 65])
def test_a_size_is_a_small_whole_number(size):
    assert "tensor_parallel_size" in validate(model=EIGHT_B, tensor_parallel_size=size)


def test_what_cant_be_split_is_refused_with_its_fix(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(folder / "config.json", model_type="olmo", architectures=["OlmoForCausalLM"])
    assert "use the vllm provider" in validate(model=str(folder), tensor_parallel_size=2)
    assert "or device to cpu" in validate(model=EIGHT_B, tensor_parallel_size=2, device="mps")
    assert "Remove trust_remote_code" in validate(model=EIGHT_B, tensor_parallel_size=2, trust_remote_code=True)


def test_each_rank_takes_its_own_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: name == "nccl")
    assert list(map(str, devices.rank_devices("cuda:2", 2))) == ["cuda:2", "cuda:3"]
    with pytest.raises(MachineError, match=r"cuda:1 to cuda:4, but only 4 GPU.* to 3 or less"):
        devices.rank_devices("cuda:1", 4)
    with pytest.raises(MachineError, match="needs gloo"):
        devices.rank_devices("cpu", 2)


def test_the_planner_counts_by_rank():
    whole = plan(EIGHT_B, "--hardware", "t4", "--quantization", "fp16", "--offload", "none", code=3)["memory"]
    planned = plan(EIGHT_B, "--hardware", "4xt4", "--quantization", "fp16", FLAG, 4)
    assert [each["device"] for each in planned["devices"]] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3", "cpu"]
    assert sum(each["weights_bytes"] for each in planned["devices"]) == whole["weights_bytes"]
    assert planned["memory"]["weights_bytes"] == pytest.approx(whole["weights_bytes"] / 4, rel=0.01)
    assert planned["memory"]["kv_cache_bytes"] == whole["kv_cache_bytes"] / 4
    copied = plan(EIGHT_B, "--hardware", "16xt4", FLAG, 16)["memory"]
    assert copied["kv_cache_bytes"] == whole["kv_cache_bytes"] / 8


def test_the_draft_model_is_planned_on_the_first_card():
    alone, drafted = (
        [each["weights_bytes"] for each in plan(EIGHT_B, "--hardware", "2xt4", FLAG, 2, *more)["devices"]]
        for more in ([], ["--draft-model", "llama3.2:1b"])
    )
    assert drafted[0] > alone[0] + 10**9 and drafted[1] == alone[1]


@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        ((EIGHT_B, "--quantization", "fp16"), {"tensor_parallel_size": 2}),
        (("llama3.1:70b",), {"tensor_parallel_size": 4, "quantization": "int4"}),
    ],
)
def test_the_planner_proposes_a_split_when_one_card_is_too_small(arguments, changes):
    first = plan(*arguments, "--hardware", "4xt4", "--offload", "none", code=3)["alternatives"][0]
    assert first["changes"] == changes and plan(*arguments, "--hardware", "4xt4", *first["flags"])["fits"]


def test_the_planner_refuses_more_ranks_than_cards():
    assert "only 2 GPU(s)" in llama("plan", EIGHT_B, "--hardware", "2xt4", FLAG, 4, code=3).err
