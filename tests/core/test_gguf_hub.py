"""GGUF models by every name: on the Hub, in the user's folders and in other apps'. And what is done with each."""

import shutil
import tarfile
from dataclasses import replace

import pytest
from huggingface_hub import constants

from llama_wizard import hub
from llama_wizard.checkpoint import weight_files
from llama_wizard.checkpoint.gguf_tensors import VIEW_FILE
from llama_wizard.distributions import store
from llama_wizard.distributions.build import containers
from llama_wizard.distributions.export import bundles
from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.hub.ranges import RemoteFile
from llama_wizard.model_names import resolve_model
from llama_wizard.providers.reference.planner.machines import read_hardware
from llama_wizard.server.service import is_name_of
from llama_wizard.wizard.actions import offers
from llama_wizard.wizard.actions.choosing import target_to_run
from support.cli import llama
from support.distributions import write_file
from support.fake_hub import COMMIT
from support.gguf_models import random_tensors, save_gguf
from support.other_apps import write_ollama_model

pytestmark = pytest.mark.usefixtures("hub_in_process")

REPOSITORY = "acme/tiny-GGUF"
PARTS = ["Q4_0/tiny-Q4_0-00001-of-00002.gguf", "Q4_0/tiny-Q4_0-00002-of-00002.gguf"]


@pytest.fixture(scope="module")
def published(tiny_llama, tmp_path_factory):
    """A repository as publishers lay one out. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("published") / "tiny-GGUF"
    for tag in ("F16", "Q8_0"):
        save_gguf(folder / f"tiny-{tag}.gguf", random_tensors({}, tag))
    save_gguf(folder / "Q4_0" / "tiny-Q4_0.gguf", random_tensors({}, "Q4_0"), split_max_tensors=10)
    (folder / "mmproj-F16.gguf").write_bytes(b"GGUF of a vision tower")
    shutil.copy(tiny_llama / "config.json", folder)
    return folder


@pytest.fixture(autouse=True)
def files(fake_hub, published):
    return fake_hub.publish(REPOSITORY, published)


@pytest.fixture
def ollama(tmp_path, monkeypatch, published):
    """Holds mario, and smollm2:135m, which is also a name in our catalogue."""
    monkeypatch.setenv("OLLAMA_MODELS", str(root := tmp_path / "ollama"))
    write_ollama_model(root, "mario", published / "tiny-Q8_0.gguf", system="You are Mario.")
    write_ollama_model(root, "smollm2:135m", published / "tiny-F16.gguf")
    return root


@pytest.fixture
def lm_studio(tmp_path, monkeypatch, published):
    monkeypatch.setenv("LMSTUDIO_HOME", str(tmp_path / "studio"))
    return shutil.copytree(published, tmp_path / "studio" / "models" / "studio" / "tiny-GGUF")


def run(model, *flags):
    return llama("run", model, "Hi", "--max-tokens", 4, "--temperature", 0, "--max-seq-len", 128, *flags)


def what_loads(model):
    """Its weights, and the files that say how it chats."""
    folder = hub.find_on_disk(resolve_model(str(model)))
    texts = [file for file in sorted(folder.iterdir()) if file.name != VIEW_FILE]
    return [file.read_bytes() for file in (*weight_files(folder), *texts)]


def planned(model, *flags, code=0):
    return llama("plan", model, "--json", *flags, code=code).json()


def cached(fake_hub):
    snapshot = fake_hub.cache / "models--acme--tiny-GGUF" / "snapshots" / COMMIT
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())


def contents(folder):
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.rglob("*") if file.is_file()}


def test_a_tag_fetches_its_parts_alone_and_a_later_start_makes_no_request(fake_hub, published):
    fake_hub.failing = {PARTS[1]}
    llama("pull", f"hf.co/{REPOSITORY}:q4_0", code=1)
    fake_hub.failing = set()
    llama("pull", f"hf.co/{REPOSITORY}:q4_0")
    assert cached(fake_hub) == PARTS

    fake_hub.requests.clear()
    assert what_loads(f"{REPOSITORY}:Q4_0") == what_loads(published / PARTS[1])
    assert f"Using {REPOSITORY}:Q4_0" in run(REPOSITORY).err
    assert fake_hub.requests == []


def test_a_wrong_tag_is_told_the_right_ones(fake_hub, files):
    assert "has no Q5_K_M. " in (error := llama("pull", f"{REPOSITORY}:Q5_K_M", code=2).err.replace("\n", " "))
    assert "Q8_0, Q4_0, F16." in error
    assert "Leave the tag out" in llama("pull", "acme/tiny:Q4_0", code=2).err
    files["other-Q8_0.gguf"] = files["tiny-Q8_0.gguf"]
    assert "other-Q8_0.gguf, tiny-Q8_0.gguf" in llama("pull", f"{REPOSITORY}:Q8_0", code=2).err
    fake_hub.models["acme/eyes"] = {"mmproj-F16.gguf": b"GGUF"}
    assert "no whole language model" in llama("pull", "acme/eyes", code=2).err
    assert fake_hub.downloads == []


def test_other_weights_come_first_unless_a_tag_is_given(fake_hub, files):
    fake_hub.models["acme/tiny"]["tiny-Q8_0.gguf"] = files["tiny-Q8_0.gguf"]
    llama("pull", "acme/tiny:Q8_0")
    assert set(fake_hub.downloads) == {"tiny-Q8_0.gguf"}
    llama("pull", "acme/tiny")
    assert "model.safetensors" in fake_hub.downloads


def test_a_plan_reads_the_header_once_and_agrees_with_that_of_the_file(fake_hub, files, published):
    size = len(files["tiny-Q8_0.gguf"])
    files["tiny-Q8_0.gguf"] += bytes(2**23)
    remote = planned(f"{REPOSITORY}:Q8_0")
    assert fake_hub.sent_bytes <= 2**20 and fake_hub.downloads == ["tiny-Q8_0.gguf"]
    assert size - 32 < remote["disk"]["download_bytes"] <= size
    local = planned(published / "tiny-Q8_0.gguf")
    assert (remote["quantization"], remote["memory"]["weights_bytes"]) == (
        local["quantization"],
        local["memory"]["weights_bytes"],
    )
    assert local["disk"]["download_bytes"] == 0 and local["missing_files"] is None


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_long_header_arrives_whole_even_from_a_mirror_that_ignores_ranges(fake_hub, files, takes_ranges):
    fake_hub.takes_ranges, files["long.gguf"] = takes_ranges, bytes(range(251)) * 20_000
    remote = RemoteFile(REPOSITORY, None, "long.gguf")
    assert b"".join(iter(lambda: remote.read(300_000), b"")) == files["long.gguf"]


def test_a_cut_file_on_the_hub_is_refused_by_name_before_its_download(fake_hub, files):
    files["tiny-Q8_0.gguf"] = files["tiny-Q8_0.gguf"][:-1000]
    assert "tiny-Q8_0.gguf is cut short" in llama("pull", f"{REPOSITORY}:Q8_0", code=2).err
    assert cached(fake_hub) == []


def test_the_best_that_fits_is_chosen_and_a_saved_distribution_keeps_it(files, tmp_path):
    files["tiny-Q4_K_M.gguf"] = save_gguf(tmp_path / "usual.gguf").read_bytes()
    needs = {
        tag: planned(f"{REPOSITORY}:{tag}", "--hardware", "cpu:8gb")["memory"]["total_bytes"]
        for tag in ("Q8_0", "Q4_K_M", "Q4_0")
    }

    def chosen(memory):
        machine = replace(read_hardware("cpu:8gb"), free_memory=int(memory))
        return target_to_run(REPOSITORY, {}, machine).provider.model.partition(":")[2]

    assert chosen(2 * needs["Q8_0"]) == "Q8_0"
    assert chosen(1.1 * needs["Q8_0"]) == "Q4_K_M"  # Q8_0 would leave little to spare
    assert chosen((needs["Q4_K_M"] + needs["Q4_0"]) / 2) == "Q4_0"
    assert chosen(needs["Q4_0"] / 2) == "Q4_K_M"

    said = llama("install", write_file(tmp_path, model=REPOSITORY), "--no-download").err
    assert "the best that fits. Also on the Hub: Q4_K_M, Q4_0, F16." in said
    assert store.load("demo").provider.model == f"{REPOSITORY}:Q8_0"


def test_the_python_api_takes_a_repository_with_no_tag(fake_hub, files):
    files["tiny-Q4_K_M.gguf"] = files["tiny-Q8_0.gguf"] + bytes(32)
    assert hub.fetch(REPOSITORY) == hub.find_on_disk(REPOSITORY) == hub.find_on_disk(f"{REPOSITORY}:Q4_K_M")
    assert cached(fake_hub) == ["tiny-Q4_K_M.gguf"]


def test_a_download_is_still_found_after_main_has_moved_on(fake_hub):
    llama("pull", f"{REPOSITORY}:Q8_0")
    repository = fake_hub.cache / "models--acme--tiny-GGUF"
    (repository / "snapshots" / ("b" * 40)).mkdir()
    (repository / "refs" / "main").write_text("b" * 40)
    assert hub.find_on_disk(f"{REPOSITORY}:Q8_0") and not hub.find_on_disk(f"{REPOSITORY}:Q8_0", "b" * 40)


def test_one_quantization_is_repaired_listed_and_removed_by_itself(fake_hub, files):
    for tag in ("Q8_0", "Q4_0"):
        llama("pull", f"{REPOSITORY}:{tag}")
    file = hub.find_gguf(f"{REPOSITORY}:Q8_0")
    file.write_bytes(b"damaged")
    assert "is damaged" not in llama("pull", f"{REPOSITORY}:Q4_0").err
    assert "tiny-Q8_0.gguf of acme/tiny-GGUF is damaged" in llama("pull", f"{REPOSITORY}:Q8_0").err
    assert file.read_bytes() == files["tiny-Q8_0.gguf"]

    rows = {row["model"]: row for row in llama("models", "--json").json() if row["downloaded_bytes"]}
    assert {model: (row["downloaded_bytes"], row["fits"]) for model, row in rows.items()} == {
        f"{REPOSITORY}:Q8_0": (len(files["tiny-Q8_0.gguf"]), True),
        f"{REPOSITORY}:Q4_0": (sum(len(files[part]) for part in PARTS), True),
    }
    llama("models", "rm", f"{REPOSITORY}:q4_0", "--yes")
    assert cached(fake_hub) == ["tiny-Q8_0.gguf"] and len(list(fake_hub.cache.glob("*/blobs/*"))) == 1
    run(f"{REPOSITORY}:Q8_0")
    assert "of quantized weights" in llama("models", "rm", REPOSITORY, "--yes").err
    assert not list(fake_hub.cache.glob("models--*"))


def test_a_file_is_known_by_its_first_bytes_and_a_folder_by_its_files(published, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    odd = shutil.copy(published / "tiny-Q8_0.gguf", tmp_path / "weights.yaml")
    assert planned(odd)["model"] == str(odd)
    assert planned(published)["model"] == str(published / "tiny-Q8_0.gguf")
    assert resolve_model(str(published / "Q4_0")) == str(published / PARTS[0])

    for name in ("one-Q8_0.gguf", "two-Q8_0.gguf"):
        shutil.copy(odd, folder / name)
    assert "holds several models" in llama("plan", folder, code=2).err
    assert "There is no file" in llama("plan", folder / "three.gguf", code=2).err
    shutil.copy(published / PARTS[1], folder)
    assert "00001-of-00002" in llama("plan", folder / "tiny-Q4_0-00002-of-00002.gguf", code=2).err


def test_a_gguf_is_a_draft_but_no_adapter_and_not_for_vllm(fake_hub, published):
    file = published / "tiny-Q8_0.gguf"
    assert "the draft" in run(file, "--draft-model", f"{REPOSITORY}:Q4_0").err and cached(fake_hub) == PARTS
    assert "give the folder that PEFT saved" in llama("pull", "acme/tiny", "--adapter", file, code=2).err
    for arguments in ([file], ["acme/tiny", "--draft-model", REPOSITORY]):
        assert "vllm provider does not serve" in llama("pull", *arguments, "--provider", "vllm", code=2).err


def test_other_apps_models_are_listed_offered_run_and_never_changed(ollama, lm_studio, fake_hub):
    before = contents(ollama) | contents(lm_studio)
    rows = {row["model"]: row for row in llama("models", "--json").json() if row["other_app"]}
    assert {"ollama:mario:latest", "lmstudio:studio/tiny-GGUF/tiny-Q8_0.gguf"} < set(rows)
    assert all(row["fits"] for row in rows.values())
    offered = offers.offered([], {}, pytest.fail)
    assert set(offered) == set(rows)
    mario = offered["ollama:mario:latest"]
    assert mario.name == "mario" and is_name_of("Mario:latest", "other", mario.provider.model)
    assert not is_name_of("mario:7b", "other", mario.provider.model)

    assert planned("studio/tiny-GGUF:q8_0")["model"] == str(lm_studio / "tiny-Q8_0.gguf")
    assert run("mario").out and any(b"You are Mario." in content for content in what_loads("mario"))
    assert "of quantized weights" in llama("models", "rm", "mario", "--yes").err
    assert "Remove it with the app" in llama("models", "rm", "mario", "--yes", code=2).err
    assert contents(ollama) | contents(lm_studio) == before and fake_hub.requests == []


def test_an_alias_means_ollamas_copy_only_until_the_original_is_wanted(ollama, fake_hub, tiny_llama):
    original = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "Using ollama:smollm2:135m" in llama("plan", "smollm2:135m").err
    assert planned("smollm2:135m", "--quantization", "int8")["model"] == original
    fake_hub.publish(original, tiny_llama)
    llama("pull", "smollm2:135m")
    assert planned("smollm2:135m")["model"] == original


@pytest.mark.parametrize("model", ["mario", "part"])
def test_a_container_is_given_the_models_own_files_and_no_others(ollama, published, tmp_path, model):
    distribution = from_answers({"model": str(published / PARTS[1]) if model == "part" else model})
    inside = tmp_path / "inside"
    for target, source in containers.folder_mounts(distribution).items():
        (place := inside / target.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, place)
    other = (published / "tiny-F16.gguf").read_bytes()
    assert all(content != other for _, content in contents(inside).values())
    named = containers.as_exported(distribution).provider.model
    assert what_loads(inside / named.lstrip("/")) == what_loads(distribution.provider.model)


@pytest.mark.parametrize("model", ["mario", "part", f"{REPOSITORY}:Q4_0"])
def test_a_bundle_carries_one_model_to_a_machine_that_has_none(ollama, lm_studio, tmp_path, monkeypatch, model):
    for tag in ("Q4_0", "F16"):
        llama("pull", f"{REPOSITORY}:{tag}")
    distribution = from_answers({"name": "demo", "model": str(lm_studio / PARTS[1]) if model == "part" else model})
    expected = what_loads(distribution.provider.model)
    (tmp_path / "wheels").mkdir()
    bundles.write_bundle(tmp_path / "demo.tar", distribution, tmp_path / "wheels", hub.ignore_progress)
    with tarfile.open(tmp_path / "demo.tar") as archive:
        assert (lm_studio / "tiny-F16.gguf").stat().st_size not in [member.size for member in archive]

    for folder in (ollama, lm_studio, hub.cache_folder()):
        shutil.rmtree(folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    llama("install", tmp_path / "demo.tar", "--no-download")
    assert what_loads(store.load("demo").provider.model) == expected


def test_a_download_that_would_mostly_be_thrown_away_is_offered_a_smaller_one(fake_hub):
    def offer(quantization):
        notes = planned("qwen3:32b", "--hardware", "h100", "--quantization", quantization)["notes"]
        return "".join(note for note in notes if "Qwen/Qwen3-32B-GGUF:Q4_K_M" in note)

    assert "downloads 61" in offer("int4") and "less exact" not in offer("int4")
    assert "less exact" in offer("fp8") and not offer("bf16")
    assert fake_hub.requests == []
