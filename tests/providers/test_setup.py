"""The wizard, for the providers that build on the bundled engine's fields."""

import pytest

from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.vllm.config import VllmConfig
from support import stand_in_vllm
from support.cli import lines, llama

FIVE = ["", "", "128", "4"]  # after the model


def saved(name="demo"):
    return llama("show", name, "--json").json()


def test_ray_from_the_review_keeps_the_answers(tiny_llama):
    answers = lines(tiny_llama, *FIVE, "provider", "ray", "0", "3", "ray://head:1", "", "max_replicas", "5", "save")
    done = llama("setup", "demo", "--no-download", stdin=answers)
    assert "at least 1" in done.err and "can't stream" in done.err
    expected = {"type": "ray", "model": str(tiny_llama), "max_seq_len": 128, "replicas": 3, "max_replicas": 5}
    assert saved()["provider"].items() >= expected.items()
    assert "counts 5 replicas" in llama("plan", "demo").out
    llama("configure", "demo", "--provider", "reference", "--no-download", "--yes", stdin=lines("", "", "", "", ""))
    assert saved()["provider"]["max_batch_size"] == 4 and "replicas" not in saved()["provider"]


def test_vllm_is_set_up_and_tried(tiny_llama, tmp_path, monkeypatch):
    stand_in_vllm.install(tmp_path, monkeypatch)
    monkeypatch.setattr("llama_wizard.hardware.gpus", list)
    answers = lines(tiny_llama, "int4", *FIVE, "4", "2", "2", "save")
    done = llama("setup", "demo", "--provider", "vllm", stdin=answers)
    assert all(words in done.err for words in ("can't make int4", "Choose from: 1, 2, 6", "The model generates"))
    assert {"--tensor-parallel-size=2", "--pipeline-parallel-size=2"} <= set(stand_in_vllm.starts(tmp_path)[0]["argv"])
    assert "--provider reference" in llama("plan", "demo", code=2).err


def test_several_nodes_need_the_first_ones_address(tiny_llama):
    answers = lines(tiny_llama, *FIVE, "1", "2", "nnodes", "2", "", "master_addr", "10.0.0.1", "nnodes", "2", "save")
    done = llama("setup", "demo", "--provider", "vllm", "--no-download", stdin=answers)
    assert "address of node 0" in done.err and saved()["provider"]["nnodes"] == 2


@pytest.mark.parametrize("provider", ["ray", "vllm"])
def test_one_that_is_not_installed_gets_a_venv(tiny_llama, provider, monkeypatch):
    monkeypatch.setattr("llama_wizard.providers.ray.config.find_spec", lambda name: None)
    monkeypatch.setattr("llama_wizard.providers.vllm.config.find_program", lambda: None)
    answers = lines(tiny_llama, *FIVE, "", "", "save")
    done = llama("setup", "demo", "--provider", provider, "--no-download", stdin=answers)
    assert saved()["environment"]["type"] == "venv" and "not installed here" in done.err
    insisted = llama("setup", "other", "--provider", provider, "--environment", "current", stdin=answers, code=3)
    assert "--environment venv" in insisted.err


def test_the_shared_cache_holds_at_least_one_context():
    assert RayConfig(model="a/b", kv_cache_tokens="64k").engine().kv_cache_tokens == 65536
    assert ReferenceConfig(model="a/b", kv_cache_tokens="1k").length_within(8192) == 1024
    with pytest.raises(ValueError, match="too few for one request"):
        ReferenceConfig(model="a/b", kv_cache_tokens="1k", max_seq_len="2k")
    with pytest.raises(ValueError, match="Unknown key"):
        VllmConfig(model="a/b", kv_cache_tokens="64k")
