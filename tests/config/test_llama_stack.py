import random
from pathlib import Path

import pytest
import yaml

from llama_wizard.distributions.yaml_file import parse
from llama_wizard.errors import BadInputError
from support.cli import llama

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "llama-stack"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"

AUGUST = """
name: first
spec: local
conda_env: first
providers:
  inference:
    provider_id: meta-reference
    model: Meta-Llama3.1-8B-Instruct
    quantization: {type: fp8}
    torch_seed: 0
    max_seq_len: 2048
  safety: {provider_id: meta-reference}
"""
OCTOBER = """
image_name: Routed GPU
apis_to_serve: [memory, inference]
routing_table:
  inference:
  - provider_type: meta-reference
    config: {quantization: null, max_batch_size: 2}
    routing_key: Llama3.1-8B-Instruct
"""
SECOND = """
version: '2'
distro_name: many
apis: [inference, agents]
providers:
  inference:
  - provider_id: embedder
    provider_type: inline::sentence-transformers
  - provider_id: together
    provider_type: remote::together
    config:
      url: https://together.example/v1
      api_key: ${env.T_KEY:=}
  - provider_id: ${env.O_URL:+ollama}
    provider_type: remote::ollama
    config:
      url: ${env.O_URL}
  - provider_id: ${env.V_ON:=__disabled__}
    provider_type: remote::vllm
    config:
      base_url: ${env.V_URL:=}
      api_token: ${env.V_TOKEN:=fake}
      max_tokens: 100
registered_resources:
  models:
  - {model_id: mini, provider_id: ollama, model_type: embedding}
  - {model_id: Llama3.2-3B, provider_id: ollama, provider_model_id: 'llama3.2:3b'}
server: {port: 5001, auth: {provider_type: oauth2}}
"""
BUILD = "name: built\ndistribution_spec:\n  providers:\n    inference: {}\n    safety: x\nimage_type: {}\n"


def validate(text, *flags, code=0):
    return llama("validate", "-", "--json", *flags, stdin=text, code=code)


def test_the_first_files_have_their_settings_flat():
    result = validate(AUGUST)
    provider = result.json()["provider"]
    assert [provider[key] for key in ("model", "torch_seed", "max_seq_len")] == [LLAMA, 0, 2048]
    assert provider["quantization"]["type"] == "fp8" and result.json()["environment"] == {"type": "current"}
    assert "APIs left out: safety." in result.err


def test_a_routing_table_names_the_model_and_no_quantization_means_bf16():
    read = validate(OCTOBER).json()
    assert (read["name"], read["provider"]["model"], read["provider"]["max_batch_size"]) == ("routed-gpu", LLAMA, 2)
    assert read["provider"]["quantization"] == {"type": "bf16"}


def test_the_first_enabled_provider_is_taken_and_the_others_are_named(monkeypatch):
    assert "Set O_URL or V_ON" in validate(SECOND, code=2).err

    monkeypatch.setenv("V_ON", "vllm")
    assert "names no model. Give one with `--model`" in validate(SECOND, code=2).err
    result = validate(SECOND, "--model", "m")
    expected = {"type": "remote", "model": "m", "base_url": "http://localhost:8000/v1", "api_key": "${env.V_TOKEN:=}"}
    assert result.json()["provider"] == expected and "settings, left out: max_tokens" in result.err

    monkeypatch.setenv("O_URL", "http://ollama.example:1")
    result = validate(SECOND)
    assert result.json()["provider"] == {
        **expected,
        "model": "llama3.2:3b",
        "base_url": "http://ollama.example:1/v1",
        "api_key": None,
    }
    assert result.json()["server"]["port"] == 5001 and "left out: auth" in result.err
    assert "inline::sentence-transformers, remote::together, remote::vllm" in result.err

    monkeypatch.setenv("T_KEY", "sk-hush")
    result = validate(SECOND, "--model", "m")
    assert result.json()["provider"]["base_url"] == "https://together.example/v1" and "hush" not in result.out


@pytest.mark.parametrize(
    ("inference", "image_type", "provider", "environment"),
    [
        ("meta-reference", "conda", "reference", "conda"),
        ("[inline::sentence-transformers, remote::tgi]", "container", "remote", "docker"),
        ("[{provider_type: inline::meta-reference}]", "venv", "reference", "venv"),
    ],
)
def test_a_build_file_takes_its_model_from_the_flag(inference, image_type, provider, environment):
    read = validate(BUILD.format(inference, image_type), "--model", LLAMA).json()
    assert (read["provider"]["type"], read["environment"]["type"]) == (provider, environment)


def test_a_fault_names_the_line_in_their_file():
    assert "<stdin>:11: provider.max_seq_len: 'lots'" in validate(AUGUST.replace("2048", "lots"), code=2).err


def test_a_literal_key_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("V_ON", "vllm")
    for key in ("sk-hush", "${env.V_TOKEN:=sk-hush}"):
        error = validate(SECOND.replace("${env.V_TOKEN:=fake}", key), "--model", "m", code=2).err
        assert "<stdin>:22: provider.api_key" in error and "hush" not in error


def test_install_runs_a_checkpoint_folder(tiny_llama):
    text = AUGUST.replace("max_seq_len: 2048", f"checkpoint_dir: {tiny_llama}")
    assert "The model generates" in llama("install", "-", stdin=text).err
    assert llama("show", "first", "--json").json()["provider"]["model"] == str(tiny_llama)


def test_any_reshaping_is_read_or_cleanly_refused(monkeypatch):
    monkeypatch.setenv("V_ON", "vllm")
    rng, refused = random.Random(0), 0

    def reshape(value):
        if rng.random() < 0.06:
            return rng.choice([None, "x", [], {}, [value], {"type": value}, "${env.NOT_SET}"])
        if isinstance(value, dict):
            return {key: reshape(inner) for key, inner in value.items()}
        return [reshape(item) for item in value] if isinstance(value, list) else value

    for data in [yaml.safe_load(text) for text in (AUGUST, OCTOBER, SECOND)] * 40:
        try:
            parse(yaml.safe_dump(reshape(data)).encode(), "run.yaml", Path(), {"model": LLAMA}, lambda note: None)
        except BadInputError as error:
            refused += 1
            assert str(error).startswith("run.yaml")
    assert 0 < refused < 100


@pytest.mark.skipif(not SAMPLES.exists(), reason="Llama Stack's own files are not beside this checkout.")
def test_llama_stacks_own_files_validate(monkeypatch):
    monkeypatch.setenv("INFERENCE_MODEL", "Llama3.1-8B-Instruct")
    monkeypatch.setenv("OLLAMA_URL", "http://ollama.example:11434")
    monkeypatch.delenv("CEREBRAS_API_KEY", raising=False)
    files = sorted(SAMPLES.glob("*.yaml"))
    assert files
    for file in files:
        names_model = "build" not in file.name and "starter" not in file.name
        result = llama("validate", file, "--json", *(() if names_model else ("--model", "m")))
        provider = result.json()["provider"]
        assert provider["type"] == ("reference" if "meta-reference" in file.name else "remote")
        assert provider["model"] == (
            LLAMA if provider["type"] == "reference" else "Llama3.1-8B-Instruct" if names_model else "m"
        )
        assert "APIs left out" in result.err


@pytest.mark.parametrize(
    ("kind", "settings", "url"),
    [
        ("openai", {}, "https://api.openai.com/v1"),
        ("together", {"url": None}, "https://api.together.xyz/v1"),
        ("groq", {"url": "https://api.groq.com"}, "https://api.groq.com/openai/v1"),
    ],
)
def test_a_hosted_service_needs_its_key_but_no_address(monkeypatch, kind, settings, url):
    providers = [{"provider_type": f"remote::{kind}", "config": {"api_key": "${env.HOSTED_KEY}", **settings}}]
    content = yaml.safe_dump({"providers": {"inference": providers}, "models": [{"model_id": "some"}]}).encode()
    with pytest.raises(BadInputError, match="Set HOSTED_KEY"):
        parse(content, "run.yaml", Path.cwd())
    monkeypatch.setenv("HOSTED_KEY", "made-up")
    assert parse(content, "run.yaml", Path.cwd()).provider.base_url == url
