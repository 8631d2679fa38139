from pathlib import Path

from support.cli import llama, spawn


def entry(listing, model):
    return next((row for row in listing.json() if row["model"] == str(model)), None)


def test_the_catalogue_is_listed_without_the_network(fake_hub):
    rows = [row.split() for row in spawn("models", env=fake_hub.env).out.splitlines()]
    assert ["meta-llama/Llama-3.1-405B-Instruct", "llama3.1:405b", "406B", "no", "gated", "chat,", "tools"] in rows
    assert ["Qwen/Qwen3-8B", "Qwen/Qwen3-8B-FP8,", "Qwen/Qwen3-8B-AWQ"] in rows
    assert fake_hub.requests == []


def test_quantized_copies_are_shown_and_freed_and_the_users_folder_stays(tiny_llama):
    for quantization in ("fp8", "int8"):
        llama("run", tiny_llama, "Hi", "--max-tokens", 1, "--quantization", quantization, "--device", "cpu")
    cached = entry(llama("models", "--json"), tiny_llama)["cached"]
    assert sorted(file["scheme"] for file in cached) == ["fp8 (e4m3 by row)", "int8 (groups of 64)"]
    assert all(Path(file["path"]).stat().st_size == file["bytes"] for file in cached)

    assert "of quantized weights" in llama("models", "rm", tiny_llama, "--yes").err
    assert not any(Path(file["path"]).exists() for file in cached)
    assert (tiny_llama / "model.safetensors").exists()
    assert "Nothing of" in llama("models", "rm", tiny_llama, code=2).err


def test_a_download_is_listed_and_deleted_only_after_a_yes(fake_hub, tiny_neox):
    size = sum(map(len, fake_hub.models["acme/tiny"].values()))
    fake_hub.publish("acme/other", tiny_neox)
    for model in ("acme/tiny", "acme/other"):
        spawn("pull", model, env=fake_hub.env)
    assert "Kept the download" in spawn("models", "rm", "acme/tiny", stdin="\n", env=fake_hub.env).err
    assert size <= entry(spawn("models", "--json", env=fake_hub.env), "acme/tiny")["downloaded_bytes"] < size + 1000

    assert "of downloads" in spawn("models", "rm", "acme/tiny", stdin="yes\n", env=fake_hub.env).err
    assert [folder.name for folder in fake_hub.cache.glob("models--*")] == ["models--acme--other"]


def test_the_remains_of_a_killed_download_are_freed(fake_hub):
    blobs = fake_hub.cache / "models--acme--tiny" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "abc.incomplete").write_bytes(bytes(4096))
    assert "Freed 4 KiB" in spawn("models", "rm", "acme/tiny", "--yes", env=fake_hub.env).err
    assert not blobs.parent.exists()
