"""vLLM itself needs a GPU. The supervisor runs a stand-in, whose flags are held to the pinned release's source."""

import ast
import json
import os
import re
import shutil
import signal
import zipfile
from contextlib import closing

import pytest

from llama_wizard.distributions.build.recipe import Recipe, name_of
from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.generation import Request, Sampling
from llama_wizard.hardware import Gpu
from llama_wizard.providers.built_in import VLLM_VERSION
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.registry import start_provider
from llama_wizard.providers.remote.bodies import BY_OWNER
from llama_wizard.providers.vllm.command import LORA_RANKS, serve_arguments
from llama_wizard.providers.vllm.config import OWN_FLAGS, PROTOCOL_FLAGS
from support import stand_in_vllm
from support.cli import llama
from support.models import edit_json
from support.processes import download_wheel, wait_until, wait_until_gone
from support.serving import serving

H100, T4 = Gpu("H100", (9, 0), 80 * 2**30), Gpu("Tesla T4", (7, 5), 15 * 2**30)
TWO_NODES = {"pipeline_parallel_size": 2, "nnodes": 2, "master_addr": "127.0.0.1"}


@pytest.fixture
def config(tiny_llama):
    return lambda **answers: from_answers({"provider": "vllm", "model": str(tiny_llama), **answers}).provider


@pytest.fixture
def parsed(config, tiny_llama):
    def parse(gpus=(H100,), warn=pytest.fail, **answers):
        folder = answers.get("model", tiny_llama)
        arguments = serve_arguments(config(**answers | {"model": str(folder)}), folder, 8123, gpus, warn)
        return vars(stand_in_vllm.parse(arguments))

    return parse


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    stand_in_vllm.install(tmp_path, monkeypatch)
    monkeypatch.setattr("llama_wizard.hardware.gpus", list)
    return lambda: stand_in_vllm.starts(tmp_path)


def say(provider, prompt="Hi"):
    return "".join(chunk.text for chunk in generate(provider, Request(prompt, Sampling(max_tokens=4))))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({}, {"host": "127.0.0.1", "port": 8123, "quantization": "fp8_per_channel", "max_model_len": 512}),
        ({}, {"seed": None, "nnodes": None, "trust_remote_code": False, "speculative_config": None}),
        ({"quantization": "fp8_block"}, {"quantization": "fp8_per_block"}),
        ({"quantization": "fp8_tensor"}, {"quantization": "fp8_per_tensor"}),
        ({"quantization": "bf16"}, {"quantization": None, "dtype": "bfloat16"}),
        ({"quantization": "none"}, {"quantization": None, "dtype": None}),
        (
            {"torch_seed": 0, "max_seq_len": 64, "max_batch_size": 1},
            {"seed": 0, "max_model_len": 64, "max_num_seqs": 1},
        ),
        (
            {"kv_cache_dtype": "fp16", "trust_remote_code": True},
            {"kv_cache_dtype": "float16", "trust_remote_code": True},
        ),
        ({"device": "cuda:2", "tensor_parallel_size": 2}, {"device_ids": "2,3", "tensor_parallel_size": 2}),
        (TWO_NODES, {"pipeline_parallel_size": 2, "nnodes": 2, "node_rank": 0, "headless": False}),
        (
            TWO_NODES | {"node_rank": 1, "master_port": 99},
            {"master_addr": "127.0.0.1", "master_port": 99, "headless": True},
        ),
        ({"extra_args": "--gpu-memory-utilization '0.5'"}, {"gpu_memory_utilization": 0.5}),
    ],
)
def test_fields_become_flags(parsed, answers, expected):
    assert expected.items() <= parsed(**answers).items()


def test_an_adapter_answers_to_the_models_name(parsed, tiny_llama, tiny_neox, tmp_path):
    adapter = tmp_path / "a=b, c"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"r": 24}')
    (adapter / "adapter_model.safetensors").touch()
    found = parsed(adapter=str(adapter), draft_model=str(tiny_neox))
    assert found["lora_modules"] == {"name": str(tiny_llama), "path": str(adapter)}
    assert found["max_lora_rank"] == 32 and found["served_model_name"] != str(tiny_llama)
    assert found["speculative_config"]["model"] == str(tiny_neox)
    assert found["tokenizer"] is None and found["chat_template"] is None

    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert parsed(adapter=str(adapter))["chat_template"] == "{{ messages }}"
    shutil.copy(tiny_llama / "tokenizer.json", adapter)
    assert parsed(adapter=str(adapter))["tokenizer"] == str(adapter)
    (adapter / "adapter_config.json").write_text('{"r": 24, "init_lora_weights": "pissa"}')
    with pytest.raises(BadInputError, match="only plain LoRA"):
        parsed(adapter=str(adapter))


def test_a_card_without_fp8_cores_is_told_what_differs(parsed):
    warnings = []
    assert parsed([T4], warnings.append, quantization="fp8")["quantization"] == "fp8_per_tensor"
    assert "Tesla T4, so this runs as fp8_tensor" in warnings[0]


@pytest.mark.parametrize("is_beside", [False, True])
def test_a_quantized_checkpoint_loads_as_stored(parsed, config, tiny_llama, tmp_path, is_beside):
    folder = shutil.copytree(tiny_llama, tmp_path / "quantized")
    if is_beside:
        (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    else:
        edit_json(folder / "config.json", quantization_config={"quant_method": "one that only vLLM reads"})
    config(model=str(folder)).check()
    assert parsed(model=folder)["quantization"] is None
    with pytest.raises(BadInputError, match="quantized already"):
        config(model=str(folder), quantization="fp8").check()


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        *(({"quantization": name}, f"can't make {name}") for name in ("int8", "int4", "fp8_e5m2")),
        ({"threads": 4}, "threads: vLLM has no such"),
        ({"device": "cpu"}, "device: vLLM has no flag"),
        ({"torch_seed": 2**32}, "too large"),
        ({"max_seq_len": 513}, "512 or less"),
        ({"tensor_parallel_size": 3}, "Choose from: 1, 2, 6"),
        ({"pipeline_parallel_size": 3}, "at most 2"),
        (TWO_NODES | {"pipeline_parallel_size": 1}, "does not divide"),
        (TWO_NODES | {"master_addr": None}, "address of node 0"),
        (TWO_NODES | {"master_addr": "head:80"}, "not a host"),
        (TWO_NODES | {"node_rank": 2}, "count from 0"),
        *(({"extra_args": f"{flag} x"}, "not for extra_args") for flag in ("--host", "--api_key", "--ho", "-tp")),
        ({"extra_args": "--no-trust-remote-code"}, "Use trust_remote_code"),
        *(({"extra_args": flag}, "only our server") for flag in ("--ssl-certfile=a.pem", "--grpc")),
        ({"extra_args": "--chat-template 'x"}, "not closed"),
    ],
)
def test_what_it_cannot_express_is_refused(config, answers, words):
    with pytest.raises(BadInputError, match=words):
        config(**answers).check()


def test_a_split_that_cannot_divide_the_heads_does_not_validate():
    text = "{name: big, provider: {type: vllm, model: 'llama3.1:8b', tensor_parallel_size: 3}}"
    assert "Choose from: 1, 2, 4, 8, 16, 32" in llama("validate", "-", stdin=text, code=2).err


def test_a_refusal_inside_the_stream_is_bad_input(config, stand_in):
    with closing(start_provider(config())) as provider, pytest.raises(BadInputError, match="out of vocabulary"):
        say(provider, [10**6])


def test_its_environment_lets_it_choose_the_versions(tiny_llama):
    recipe = Recipe.of(from_answers({"provider": "vllm", "model": str(tiny_llama), "environment": "venv"}))
    assert f"vllm=={VLLM_VERSION}" in recipe.requirements and "torch" not in map(name_of, recipe.requirements)
    assert recipe.pins == {} and recipe.is_for_gpu


def test_it_is_neither_started_nor_built_where_it_cannot_run(tiny_llama, config, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("llama_wizard.hardware.gpus", list)
    monkeypatch.setattr(
        "llama_wizard.distributions.build.environments.make", lambda *_: pytest.fail("It would fetch CUDA.")
    )
    assert "--environment venv" in llama("run", tiny_llama, "Hi", "--provider", "vllm", code=3).err
    text = json.dumps({"name": "big", "environment": "venv", "provider": config().model_dump(mode="json")})
    assert "NVIDIA GPU" in llama("install", "-", stdin=text, code=3).err


def test_too_few_gpus_are_found_before_it_starts(config, stand_in, monkeypatch):
    monkeypatch.setattr("llama_wizard.hardware.gpus", lambda: [T4])
    with pytest.raises(MachineError, match="needs 2 GPUs here, and this machine has 1"):
        start_provider(config(tensor_parallel_size=2))
    assert not stand_in()


def test_it_is_started_again_until_it_keeps_dying(config, stand_in, home):
    with closing(start_provider(config())) as provider:
        for count in range(1, 5):
            wait_until(lambda count=count: len(stand_in()) == count and provider.fault() is None)
            assert say(provider) == "Paris"
            with pytest.raises(UserError):
                say(provider, "die")
            wait_until_gone(stand_in()[count - 1]["pids"])
        wait_until(lambda: "status 7. It will not start again" in str(provider.fault()))
        with pytest.raises(UserError, match="status 7"):
            say(provider)
    first = stand_in()[0]
    key, log = first["variables"]["VLLM_API_KEY"], next((home / "vllm").iterdir()).read_text()
    assert key not in " ".join(first["argv"]) + log and "with the key ***" in log
    assert first["variables"].items() >= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}.items()


def test_a_failed_start_quotes_its_last_words(tiny_llama, stand_in, tmp_path):
    (tmp_path / "crash").touch()
    assert "CUDA out of memory" in llama("run", tiny_llama, "Hi", "--provider", "vllm", code=1).err
    wait_until_gone(stand_in()[0]["pids"])


def test_one_node_of_two_installs_unstarted_and_only_computes(config, stand_in):
    worker = config(**TWO_NODES, node_rank=1)
    text = json.dumps({"name": "big", "provider": worker.model_dump(mode="json")})
    assert "on every node" in llama("install", "-", stdin=text).err and not stand_in()
    with closing(start_provider(worker)) as provider:
        assert "--headless" in wait_until(stand_in)[0]["argv"] and provider.fault() is None
        with pytest.raises(UserError, match="node 0"):
            say(provider)
    wait_until_gone(stand_in()[0]["pids"])


@pytest.mark.slow
def test_it_ends_with_a_server_that_is_killed(tiny_llama, stand_in, tmp_path):
    with serving(tmp_path, tiny_llama, "--provider", "vllm") as server:
        assert server.client().completions.create(model=str(tiny_llama), prompt="Hi").choices[0].text == "Paris"
        os.kill(server.process.pid, signal.SIGKILL)
    wait_until_gone(stand_in()[0]["pids"])


def literal(tree, name):
    """The constants in `name = Literal[...]`."""
    (node,) = (n for n in tree.body if isinstance(n, ast.Assign) and getattr(n.targets[0], "id", "") == name)
    return {each.value for each in ast.walk(node.value) if isinstance(each, ast.Constant)}


def fields(tree, *classes):
    bodies = (node.body for node in tree.body if isinstance(node, ast.ClassDef) and node.name in classes)
    return {line.target.id for body in bodies for line in body if isinstance(line, ast.AnnAssign)}


@pytest.mark.slow
def test_the_flags_are_those_of_the_pinned_release(tmp_path):
    path = download_wheel(f"vllm=={VLLM_VERSION}", tmp_path)
    with zipfile.ZipFile(path) as wheel:
        text = lambda name: wheel.read(f"vllm/{name}.py").decode()  # noqa: E731
        tree = lambda name: ast.parse(text(name))  # noqa: E731
        sources = text("engine/arg_utils") + text("entrypoints/common/cli_args")
        frontend = fields(tree("entrypoints/common/cli_args"), "BaseFrontendArgs", "FrontendArgs")
        flags = {
            *re.findall(r'add_argument\(\s*"(--[\w-]+)"', sources),
            *(f"--{n.replace('_', '-')}" for n in frontend),
        }
        named = {*stand_in_vllm.SWITCHES, *stand_in_vllm.CHOICES, *stand_in_vllm.TYPES, *OWN_FLAGS, *PROTOCOL_FLAGS}
        assert named - flags == set()
        for flag, module, name in [
            ("--quantization", "model_executor/layers/quantization/__init__", "QuantizationMethods"),
            ("--dtype", "config/model", "ModelDType"),
            ("--kv-cache-dtype", "config/cache", "CacheDType"),
            ("--distributed-executor-backend", "config/parallel", "DistributedExecutorBackend"),
        ]:
            assert set(stand_in_vllm.CHOICES[flag]) <= literal(tree(module), name)
        assert set(LORA_RANKS) <= literal(tree("config/lora"), "MaxLoRARanks")
        assert "draft_model" in literal(tree("config/speculative"), "SpeculativeMethod")
        assert {"method", "model", "num_speculative_tokens"} <= fields(tree("config/speculative"), "SpeculativeConfig")
        assert all(f'"VLLM_{name}": lambda' in text("envs") for name in ("API_KEY", "NO_USAGE_STATS", "HOST_IP"))
        ours = BY_OWNER["vllm"].options
        completion = fields(tree("entrypoints/openai/completion/protocol"), "CompletionRequest")
        assert ours <= completion | fields(tree("entrypoints/openai/chat_completion/protocol"), "ChatCompletionRequest")
    path.unlink()
