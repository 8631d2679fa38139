"""Strict loading, and the cache of quantized weights."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from llama_wizard import hardware, weight_cache
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.providers.reference.formats import opened
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support.engine import FP8, load, logits_of, random_tokens
from support.models import edit_json, edit_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def quantized(monkeypatch):
    """The shape of each tensor that gets quantized."""
    shapes, real = [], opened.quantize
    monkeypatch.setattr(opened, "quantize", lambda weight, *rest: shapes.append(weight.shape) or real(weight, *rest))
    return shapes


def logits(folder, scheme=FP8, **options):
    return logits_of(load(folder, scheme, **options).forward, random_tokens(8))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, None, "has no tensor"),
        ("lm_head.weight", None, "has no tensor"),
        (f"{UP}_scale", torch.ones(1), "no place for"),
        (UP, torch.ones(300, 145), r"shape \[300, 145\]"),
        (UP, torch.ones(300, 144, dtype=torch.int32), "is I32"),
        (UP, torch.ones(300, 144, dtype=torch.int8), "has no tensor .*weight_scale"),
        (UP, torch.full((300, 144), torch.nan), "NaN"),
        ("model.norm.weight", torch.full((144,), -torch.inf), "infinity"),
        ("model.embed_tokens.weight", torch.full((263, 144), torch.nan), "NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(folder, name, tensor, cause):
    edit_tensors(folder, {name: tensor})
    with pytest.raises(BadInputError, match=cause) as refusal:
        load(folder)
    assert name in str(refusal.value) and "model.safetensors" in str(refusal.value)
    assert all(file.scheme for file in weight_cache.cached_files()), "a partial file was left"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"", "no valid safetensors header"),
        (lambda data: b"\xff" * 64, "no valid safetensors header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_by_name(folder, damage, cause):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(BadInputError, match=f"model.safetensors.*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "wombat"}, "'wombat'.*Upgrade transformers"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "a causal language model"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"hidden_act": "snake"}, "snake"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"partial_rotary_factor": 0.5}, "rotates 12"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'.*does not read"),
    ],
)
def test_a_config_that_we_do_not_implement_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(BadInputError, match=cause):
        load(folder, warn=lambda message: None)


def test_weights_beyond_fp16_are_refused_in_fp16(folder):
    edit_tensors(folder, {UP: torch.full((300, 144), 1e5)})
    with pytest.raises(BadInputError, match="too large for fp16"):
        load(folder, Scheme("fp16"))


def test_too_little_memory_is_found_before_any_weight_is_read(folder, monkeypatch, quantized):
    monkeypatch.setattr(hardware, "available_memory", lambda: 100_000)
    with pytest.raises(MachineError, match="98 KiB free"):
        load(folder)
    assert not quantized


def test_a_cache_that_could_outgrow_memory_gets_a_warning(folder, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 1_000_000)
    warnings = []
    load(folder, limits=Limits(512, 64), warn=warnings.append)
    assert "Lower max_seq_len" in warnings[0]


def test_the_second_start_maps_what_the_first_quantized(folder, quantized):
    first = logits(folder)
    assert len(quantized) == 2 * 7 + 1
    assert torch.equal(logits(folder), first)
    assert len(quantized) == 2 * 7 + 1


def test_the_cache_is_keyed_by_scheme_and_source(folder):
    first = logits(folder)
    assert not torch.equal(logits(folder, DEFAULT_INT8), first)
    edit_tensors(folder, {UP: torch.zeros(300, 144, dtype=torch.bfloat16)})
    assert not torch.equal(logits(folder), first)
    assert sorted(file.scheme for file in weight_cache.cached_files()) == [str(FP8), str(DEFAULT_INT8)]


@pytest.mark.parametrize("damage", ["weight", "index", "trailer", "cut", "empty"])
def test_a_damaged_cache_is_rebuilt(folder, damage):
    expected, warnings = logits(folder), []
    (file,) = weight_cache.cached_files()
    data = bytearray(file.path.read_bytes())
    if damage in ("cut", "empty"):
        data = data[: len(data) // 2 if damage == "cut" else 0]
    else:
        data[{"weight": 5000, "index": -60, "trailer": -15}[damage]] ^= 1
    file.path.write_bytes(data)
    assert torch.equal(logits(folder, warn=warnings.append), expected)
    assert ["damaged" in warning for warning in warnings] == [True]
    assert torch.equal(logits(folder), expected)


def test_a_full_disk_costs_only_the_cache(folder, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    with monkeypatch.context() as patch:
        patch.setattr(weight_cache, "write_index", fail)
        uncached = logits(folder, warn=warnings.append)
    assert "No space left" in warnings[0]
    assert not weight_cache.cached_files()
    assert torch.equal(uncached, logits(folder))


def test_two_starts_at_once_quantize_once(folder, quantized):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(logits, [folder] * 2)
    assert torch.equal(first, second)
    assert len(quantized) == 2 * 7 + 1


@pytest.mark.parametrize("cache_format", ["bf16", "e4m3"])
def test_a_cache_too_coarse_for_the_architecture_gets_a_warning(tiny_neox, cache_format):
    warnings = []
    assert load(tiny_neox, kv_cache_format=cache_format, warn=warnings.append).cache.format == cache_format
    assert "kv_cache_dtype to auto" in warnings[0]
