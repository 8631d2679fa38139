import json
import random
import re
import shutil
from pathlib import Path

import pytest

from llama_wizard import hardware, installed_torch
from llama_wizard.architecture import read_spec, spec_from
from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.hardware import Gpu
from llama_wizard.installed_torch import InstalledTorch
from llama_wizard.model_names import catalogue, catalogue_entry
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.planner.alternatives import find_alternatives
from llama_wizard.providers.reference.planner.facts import from_catalogue
from llama_wizard.providers.reference.planner.machines import bandwidth_of, card_names, read_hardware
from llama_wizard.providers.reference.planner.plan import Planner
from llama_wizard.wizard.doctor import model as doctor
from llama_wizard.wizard.plan import fit
from support.cli import lines, llama, spawn
from support.fake_hub import unreachable_hub
from support.models import PYTHIA, SMOL, save_tiny_model

GIB = 2**30
EIGHT_B = "Meta-Llama3.1-8B-Instruct"
TOO_MUCH = (EIGHT_B, "--hardware", "rtx4090", "--quantization", "fp8", "--max-seq-len", 32768, "--max-batch-size", 4)


def plan(*arguments, code=0):
    return llama("plan", *arguments, "--json", code=code).json()


def test_a_gated_model_is_planned_offline_with_no_torch(tmp_path):
    with unreachable_hub(tmp_path) as env:
        result = spawn("plan", *TOO_MUCH, env={**env, "PYTHONPROFILEIMPORTTIME": "1"}, code=3)
    assert "does not fit" in result.out and "16.0 GiB" in result.out and "(an estimate)" in result.out
    assert not {"torch", "numpy", "httpx"} & {line.split("|")[-1].strip() for line in result.err.splitlines()}


def test_every_alternative_fits_when_planned():
    refused = plan(*TOO_MUCH, code=3)
    assert (refused["fits"], refused["memory"]["kv_cache_bytes"]) == (False, 16 * GIB)
    assert refused["kernel"] == {"decode": "triton-weight-only", "prefill": "triton-fp8-cores"}
    kinds = [list(each["changes"]) for each in refused["alternatives"]]
    assert kinds == [
        [key] for key in ("kv_cache_tokens", "kv_cache_dtype", "max_seq_len", "max_batch_size", "quantization", "model")
    ]
    for alternative in refused["alternatives"]:
        assert plan(*TOO_MUCH, *alternative["flags"])["memory"]["total_bytes"] == alternative["total_bytes"]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_does_not_fit_has_alternatives_that_do(seed):
    rng, refusals = random.Random(seed), 0
    for _ in range(12):
        planner = Planner(read_hardware(rng.choice([*card_names(), "cpu:2gb", "cpu:16gb"])))
        entry = rng.choice(catalogue())
        settings = {
            "model": entry.id,
            "quantization": rng.choice(["fp8", "none", "int4", "fp32"]),
            "max_seq_len": rng.randint(2, entry.context),
            "max_batch_size": rng.choice([1, 3, 64]),
        }
        if not (planned := planner.plan(coerce(ReferenceConfig, settings))).fits:
            refusals += 1
            alternatives = find_alternatives(planner, planned)
            assert alternatives, (settings, planner.machine.name)
            for each in alternatives:
                assert Planner(planner.machine).plan(coerce(ReferenceConfig, settings | each.changes)).fits
    assert refusals


@pytest.mark.parametrize("key", ["max_seq_len", "max_batch_size"])
def test_the_largest_value_fits_and_the_next_does_not(key):
    planner, config = Planner(read_hardware("t4")), coerce(ReferenceConfig, {"model": EIGHT_B})
    largest = planner.largest(config, key)
    assert [planner.plan(config.model_copy(update={key: largest + more})).fits for more in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("written", "cards", "gibibytes"),
    [("h100", 1, 79), ("RTX 4090", 1, 23), ("4xt4", 4, 15), ("2 x NVIDIA A100:40GB", 2, 40), ("a100-40gb", 1, 40)],
)
def test_cards_are_read_as_people_write_them(written, cards, gibibytes):
    gpus = read_hardware(written).gpus
    assert (len(gpus), gpus[0].total_bytes // GIB) == (cards, gibibytes)


def test_a_card_is_found_by_its_own_name_and_by_its_size():
    for key in card_names():
        gpus = read_hardware(key).gpus
        assert read_hardware(gpus[0].name).gpus == gpus
    assert [bandwidth_of(read_hardware(f"a100:{size}gb").gpus[0]) for size in (40, 80)] == [1555e9, 1935e9]


def test_a_full_disk_still_offers_a_smaller_model_that_is_on_it(smol_folder, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 64 * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 2**20))
    [alternative] = plan("llama3.1:405b", "--device", "cpu", code=3)["alternatives"]
    assert plan("llama3.1:405b", "--device", "cpu", *alternative["flags"])["disk"]["download_bytes"] == 0


def test_any_text_is_hardware_or_is_refused_with_the_choices():
    assert read_hardware("CPU:1.5GiB").free_memory == 1.5 * GIB
    rng, parts = random.Random(0), ["cpu", "t4", "x", "4", "0", ":", "gb", ".", "-", "9" * 30, "٤", " ", "\0"]
    for written in [
        "",
        "cpu",
        "0xt4",
        "t4:0gb",
        *("".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(500)),
    ]:
        try:
            machine = read_hardware(written)
        except BadInputError as error:
            assert "cpu:16gb" in error.fix
        else:
            assert machine.free_memory or machine.gpus[0].free_bytes
    assert "Did you mean 'rtx4090'?" in llama("plan", SMOL, "--hardware", "4090", code=2).err


def test_several_cards_are_planned_as_the_one_that_would_be_used():
    one, four = (plan("llama3.1:70b", "--hardware", spec) for spec in ("t4", "4xt4"))
    assert four["memory"] == one["memory"] and "1 of the 4 GPUs" in four["notes"][0]
    assert "weight-only" in four["fp8"] and "tensor cores" not in four["fp8"]


def test_a_real_cards_name_finds_its_bandwidth():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "Tesla T4", "NVIDIA GeForce RTX 4090 Laptop GPU", "L40")
    assert [bandwidth_of(Gpu(name, (9, 0), 0)) for name in names] == [3350e9, 2000e9, 320e9, None, None]


def test_this_machines_cards_are_used_if_torch_can(monkeypatch):
    cards = [Gpu("NVIDIA L4", (8, 9), free * GIB, 24 * GIB) for free in (2, 20)]
    monkeypatch.setattr(hardware, "gpus", lambda: cards)
    monkeypatch.setattr(hardware, "available_memory", lambda: 64 * GIB)
    monkeypatch.setattr(installed_torch, "find", lambda: InstalledTorch("2.13.0", "cu130", "cuda", (13, 0)))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 99 * GIB))
    refused = plan(EIGHT_B, code=3)
    assert [need["device"] for need in refused["devices"]] == ["cuda:0", "cpu"]
    assert [refused["alternatives"][at]["changes"] for at in (0, -1)] == [{"device": "cuda:1"}, {"device": "cpu"}]

    monkeypatch.setattr(installed_torch, "find", lambda: InstalledTorch("2.13.0", "cpu", "cpu", None))
    assert re.search("not on the NVIDIA L4.*pip install", plan(EIGHT_B)["notes"][0])
    assert "for the CPU only" in llama("plan", EIGHT_B, "--device", "cuda", code=3).err
    assert plan(EIGHT_B, "--device", "cuda:1", "--environment", "venv")["devices"][0]["device"] == "cuda:1"


def test_a_containers_limit_is_the_free_memory(monkeypatch, tmp_path, tiny_llama):
    (tmp_path / "memory.max").write_text(str(2**27))
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    assert plan(tiny_llama, "--device", "cpu", code=3)["memory"]["free_bytes"] == 2**27


def test_the_loading_peak_counts_when_it_is_larger(tiny_llama):
    host = plan(EIGHT_B, "--hardware", "h100")["devices"][1]
    assert host["total_bytes"] == host["loading_peak_bytes"] > host["embedding_bytes"] + host["overhead_bytes"]


def test_a_hub_model_is_planned_from_its_headers_as_it_is_from_disk(fake_hub, tmp_path):
    folder = save_tiny_model(tmp_path / "sharded", "llama", dtype="float32", shard_size="500KB")
    files = fake_hub.publish("acme/sharded", folder)
    arguments = ("--quantization", "none", "--hardware", "cpu:8gb")
    remote = spawn("plan", "acme/sharded", *arguments, "--json", env=fake_hub.env).json()
    assert remote["quantization"] == "fp32" and remote["memory"] == plan(folder, *arguments)["memory"]
    assert remote["disk"]["download_bytes"] == sum(len(files[name]) for name in files if name.endswith(".safetensors"))
    assert not list(fake_hub.cache.rglob("*.safetensors"))

    fake_hub.claimed_size = 2**50
    assert "HF_HOME can name another disk" in spawn("plan", "acme/sharded", env=fake_hub.env, code=3).out


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantization": "int4", "kv_cache_dtype": "fp8", "max_batch_size": 3},
        {"quantization": "fp8_block", "max_seq_len": 100},
        {"quantization": "none"},
        {"quantization": "fp32"},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_kernels", [True, False])
def test_the_engine_allocates_what_was_planned(tiny_llama, tiny_neox, settings, has_kernels, monkeypatch):
    from llama_wizard.providers.reference.assembly import assemble
    from llama_wizard.providers.reference.kernels.cpu import library
    from llama_wizard.providers.registry import LoggingReporter

    if not has_kernels:
        monkeypatch.setattr(library, "load_fault", lambda: "No compiler")
    config = coerce(
        ReferenceConfig, {"model": str(tiny_neox), "draft_model": str(tiny_llama), "device": "cpu"} | settings
    )
    planned, parts = Planner(this_machine()).plan(config), assemble(config, LoggingReporter())
    need, models = planned.needs[0], (parts.loaded, parts.draft)
    arrays = [array for each in models for linear in each.model.weights.linears() for array in linear.arrays.values()]
    # The C kernels pad a matrix to whole panels, which adds up to a fifth to matrices as small as these.
    assert (
        need.weights_bytes <= sum(array.nbytes for array in arrays) <= need.weights_bytes * (1.25 if has_kernels else 1)
    )
    state = [array for each in models for layer in each.cache.layers.values() for array in layer.values()]
    assert need.kv_cache_bytes == sum(array.nbytes for array in state)
    assert f"in {planned.decision.scheme} on" in parts.summary and f"kernel {planned.kernels[0]})" in parts.summary


def sizes(spec):
    return spec.layer_parts, spec.vocab_size, spec.context, spec.tied_head


def test_the_catalogue_agrees_with_real_configs(smol_folder, pythia_folder):
    for model, folder in ((SMOL, smol_folder), (PYTHIA, pythia_folder)):
        assert sizes(spec_from(catalogue_entry(model).config, model)) == sizes(read_spec(folder, model))
    for entry in catalogue():  # a name states the size, to within its maker's rounding
        spec = spec_from(entry.config, entry.id)
        stated = f"{entry.name} {' '.join(entry.aliases)}".replace("E4B", "8B")  # 4B without its embeddings
        number, unit = re.findall(r"([\d.]+)([bBmM])\b", stated)[0]
        assert not spec.fallback
        assert from_catalogue(entry.id).parameters == pytest.approx(
            float(number) * (1e6 if unit in "mM" else 1e9), rel=0.35
        )


@pytest.mark.parametrize(
    ("file", "model"),
    [
        ("fbgemm_llama3.1-405b", "meta-llama/Llama-3.1-405B-Instruct"),
        ("modelopt_llama3.1-70b", "meta-llama/Llama-3.1-70B-Instruct"),
        ("fp8_block_qwen3-8b", "Qwen/Qwen3-8B"),
        ("modelopt_inline_qwen3-32b", "Qwen/Qwen3-32B"),
    ],
)
def test_the_catalogue_agrees_with_published_exports(file, model):
    path = Path(__file__).parents[3] / "shared" / "samples" / "quant-configs" / f"{file}.config.json"
    if not path.exists():
        pytest.skip("The sample configs are not beside this checkout.")
    assert sizes(spec_from(catalogue_entry(model).config, model)) == sizes(
        spec_from(json.loads(path.read_text()), model)
    )


def test_setup_and_install_refuse_what_does_not_fit_unless_forced(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: GIB)
    answers, on_cpu = lines(tiny_llama, "fp8", "", 512, 4096), ("--device", "cpu")
    refused = llama("setup", "big", "--yes", *on_cpu, stdin=answers, code=3).err
    assert "does not fit" in refused and "\n  --max-batch-size " in refused and "Your answers are kept" in refused
    assert llama("list", "--json").json() == []
    assert "--yes --force" in llama("setup", "big", "--yes", "--resume", "--force").err
    assert "does not fit" in llama("configure", "big", "--yes", "--no-download", stdin="\n" * 5).err

    (file := tmp_path / "big.json").write_text(llama("show", "big", "--json").out)
    llama("rm", "big", "--yes")
    assert "does not fit" in llama("install", file, code=3).err
    assert "The model generates" in llama("install", file, "--force").err


@pytest.mark.parametrize("answers", [{"provider": "vllm"}, {"provider": "ray", "address": "auto"}])
def test_this_machines_plan_does_not_refuse_a_model_that_runs_elsewhere(answers, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: GIB)
    model = {"model": "llama3.1:405b"}
    elsewhere = from_answers(model | answers)
    fit.require_fit(elsewhere, force=False)
    assert doctor._plan(elsewhere) is None
    with pytest.raises(MachineError, match="does not fit"):
        fit.require_fit(from_answers(model | {"provider": "ray"}), force=False)


def test_a_remote_model_has_no_plan():
    remote = ("--provider", "remote", "--base-url", "http://remote.invalid")
    assert "nothing to plan" in llama("plan", SMOL, *remote, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "length", "batch"), [("fp8", 512, 1), ("none", 2048, 2)])
@pytest.mark.parametrize("model", [SMOL, PYTHIA])
def test_predicted_memory_is_within_a_tenth_of_the_peak(model, quantization, length, batch):
    from benchmarks.planner import starts

    for predicted, measured in starts(model, quantization, length, batch):
        assert predicted == pytest.approx(measured, rel=0.1)
