"""Which files `llama pull` fetches, and how it names a failure."""

import pytest

from support.cli import llama, spawn
from support.exports import save_meta_layout, save_pickles
from support.fake_hub import COMMIT, unreachable_hub
from support.models import save_tiny_model

pytestmark = pytest.mark.usefixtures("hub_in_process")

SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


def test_only_needed_files_are_fetched_and_a_later_start_makes_no_request(fake_hub):
    unwanted = ("pytorch_model.bin", "onnx/model.onnx", "original/consolidated.safetensors", "vocab.json", "README.md")
    fake_hub.models["acme/tiny"].update(dict.fromkeys(unwanted, b"unwanted"))
    pulled = llama("pull", "acme/tiny")
    assert sorted(fake_hub.downloads) == sorted([*SMALL_FILES, "model.safetensors"])
    assert "Downloading model.safetensors" in pulled.err and pulled.out == ""

    fake_hub.requests.clear()
    assert "Running in fp8" in llama("run", "acme/tiny", "Hi", "--max-tokens", 2).err
    assert fake_hub.requests == []


def test_a_sharded_download_goes_on_from_the_shard_that_failed(fake_hub, tmp_path):
    files = fake_hub.publish("acme/shards", save_tiny_model(tmp_path / "shards", "llama", shard_size="300KB"))
    shards = sorted(name for name in files if name.endswith(".safetensors"))
    assert len(shards) > 2
    fake_hub.failing = {shards[1]}
    assert "What has arrived is kept" in llama("pull", "acme/shards", code=1).err

    fake_hub.failing, fake_hub.downloads = set(), []
    llama("pull", "acme/shards")
    assert fake_hub.downloads == shards[1:]
    snapshot = fake_hub.cache / "models--acme--shards" / "snapshots" / COMMIT
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == files


def test_a_gated_model_points_to_its_licence(fake_hub, tiny_llama):
    model = "meta-llama/Llama-3.1-8B-Instruct"
    fake_hub.publish(model, tiny_llama)
    fake_hub.gated.add(model)
    error = llama("pull", "Meta-Llama3.1-8B-Instruct", code=1).err
    assert f"{model} is gated" in error and f"licence at https://huggingface.co/{model}" in error


def test_a_missing_model_is_offered_its_neighbour(fake_hub):
    error = llama("pull", "EleutherAI/pithia-160m", code=2).err
    assert "The Hub has no model EleutherAI/pithia-160m" in error and "Did you mean EleutherAI/pythia-160m?" in error


def test_a_missing_revision_is_named(fake_hub):
    assert "has no revision 'v9'" in llama("pull", "acme/tiny", "--revision", "v9", code=2).err


def test_an_unreachable_hub_points_to_the_network_and_keeps_the_token_secret(tmp_path):
    with unreachable_hub(tmp_path) as env:
        error = spawn("pull", "acme/tiny", env={**env, "HF_TOKEN": "hf_hush"}, code=1).err
    assert "Can't reach the Hub" in error and "HTTPS_PROXY" in error and "hush" not in error


def test_offline_mode_is_named_and_obeyed(fake_hub):
    error = spawn("pull", "acme/tiny", env={**fake_hub.env, "HF_HUB_OFFLINE": "1"}, code=1).err
    assert "Unset HF_HUB_OFFLINE" in error
    assert fake_hub.requests == []


def test_a_small_disk_is_found_before_the_weights_are_fetched(fake_hub):
    fake_hub.claimed_size = 2**60
    assert "GiB of disk" in llama("pull", "acme/tiny", code=3).err
    assert sorted(fake_hub.downloads) == SMALL_FILES


@pytest.mark.parametrize("absent", ["model.safetensors", "config.json", "tokenizer.json"])
def test_an_unusable_repository_is_refused_before_any_download(fake_hub, absent):
    del fake_hub.models["acme/tiny"][absent]
    assert f"acme/tiny has no {absent}" in llama("pull", "acme/tiny", code=2).err
    assert fake_hub.downloads == []


def test_a_shard_that_the_hub_lacks_is_not_called_a_missing_model(fake_hub):
    files = fake_hub.models["acme/tiny"]
    del files["model.safetensors"]
    files["model.safetensors.index.json"] = b'{"weight_map": {"weight": "lost.safetensors"}}'
    assert "lacks a file that acme/tiny needs" in llama("pull", "acme/tiny", code=1).err


def test_pickles_metas_layout_and_adapters_are_fetched_too(fake_hub, tiny_llama, tmp_path):
    def fetched(*arguments):
        fake_hub.downloads.clear()
        llama("pull", *arguments)
        return set(fake_hub.downloads)

    files = fake_hub.publish("acme/pickles", save_pickles(tiny_llama, tmp_path / "pickles", shards=2))
    files["hf_quant_config.json"] = b"{}"
    adapter = fake_hub.models["acme/lora"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    assert fetched("acme/pickles", "--adapter", "acme/lora") == {*files, *adapter}

    save_meta_layout(tiny_llama, tmp_path / "meta" / "original", shards=2)
    files = fake_hub.publish("acme/meta", tmp_path / "meta")
    fake_hub.failing = {"original/consolidated.00.pth"}
    llama("pull", "acme/meta", code=1)
    fake_hub.failing = set()
    assert fetched("acme/meta") == {"original/consolidated.00.pth"}
    assert {file.name for file in fake_hub.cache.glob("*meta/snapshots/*/*/*")} == {name[9:] for name in files}
    assert fetched("acme/meta") == set()
