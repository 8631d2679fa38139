"""Checkpoints that other programs quantized."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_wizard.checkpoint import read_headers
from llama_wizard.checkpoint.quantization import read_quantization
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.contents import take_inventory
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.schemes import DEFAULT_INT4, Scheme
from support import exports
from support.cli import llama
from support.engine import (
    FP8,
    FP32,
    assert_matches_transformers,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    rounds_inputs,
    transformers_logits,
)
from support.exports import awq, compressed_tensors, export, fp8, gptq, int8, packed
from support.models import FAMILIES, edit_json, edit_tensors, save_tiny_model

SHARED = Path(__file__).parents[3] / "shared"
TOKENS = random_tokens(48)
ROW, TENSOR, BLOCK = (1, 0), (0, 0), (128, 128)
FLOAT = {"type": "float", "num_bits": 8}
AUTO_FP8 = {"quant_method": "fp8"}
BLOCKS = {**AUTO_FP8, "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
STATIC = {"input_scale": torch.tensor([0.02])}
UP, ATTENTION = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn"


def mixed(module, weight):
    kinds = {"q_proj": fp8(ROW), "k_proj": packed(symmetric=False), "gate_proj": int8(), "up_proj": fp8(BLOCK)}
    return kinds.get(module.rpartition(".")[2], lambda *_: None)(module, weight)


def ints(bits, group, zeros=False):
    return Scheme(f"int{bits}", "group" if group else "row", group, zeros)


BY_TENSOR, BY_BLOCK = Scheme("e4m3", "tensor"), Scheme("e4m3", "block")
# Each format's packer, its config, and the scheme that it is then held in.
FORMATS = {
    "static": (fp8(TENSOR, shape=torch.flatten, **STATIC), compressed_tensors(FLOAT, None), BY_TENSOR),
    "dynamic": (fp8(ROW), {"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": ["Linear"]}}, FP8),
    "frozen": (fp8(TENSOR, weight_zero_point=torch.zeros(1, 1).to(exports.E4M3)), compressed_tensors(), BY_TENSOR),
    "blocks of 64": (
        fp8((64, 64)),
        compressed_tensors({**FLOAT, "block_structure": [64, 64]}),
        Scheme("e4m3", "group", 64),
    ),
    "autofp8": (fp8(TENSOR, shape=torch.squeeze, **STATIC), AUTO_FP8, BY_TENSOR),
    "e5m2": (fp8(ROW, dtype=torch.float8_e5m2), AUTO_FP8, Scheme("e5m2")),
    "amd": (fp8(ROW, dtype=torch.float8_e4m3fnuz), AUTO_FP8, FP8),
    "deepseek": (fp8(BLOCK, "weight_scale_inv"), BLOCKS, BY_BLOCK),
    "e8m0": (
        fp8(BLOCK, "weight_scale_inv", lambda grid: grid.to(torch.float8_e8m0fnu), powers_of_two=True),
        BLOCKS,
        BY_BLOCK,
    ),
    "transformers": (
        fp8(TENSOR, "weight_scale_inv", torch.squeeze, activation_scale=torch.tensor(0.02)),
        {**AUTO_FP8, "weight_block_size": None},
        BY_TENSOR,
    ),
    "fbgemm": (fp8(ROW), {"quant_method": "fbgemm_fp8"}, FP8),
    "modelopt rows": (fp8(ROW, shape=torch.flatten), {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, FP8),
    "modelopt blocks": (fp8(BLOCK, shape=lambda grid: grid[:, None, :, None]), {"quant_algo": "FP8_PB_WO"}, BY_BLOCK),
    "int8": (int8(), compressed_tensors({}), ints(8, 0)),
    "uncompressed": (int8(False, True), compressed_tensors({"num_bits": 8}, format="dense"), ints(8, 0, True)),
    "w4a16": (packed(), compressed_tensors({"num_bits": 4, "group_size": 32}), ints(4, 32)),
    "w4a16 ordered": (packed(4, 96, False, True), compressed_tensors({"group_size": 96}), ints(4, 32, True)),
    "w8a16": (packed(8, -1), compressed_tensors({}), ints(8, 0)),
    "w3a16": (packed(3, symmetric=False), compressed_tensors({"num_bits": 3, "group_size": 32}), ints(4, 32, True)),
    "w6a16": (packed(6), compressed_tensors({"num_bits": 6, "group_size": 32}), ints(8, 32)),
    "gptq": (gptq(4, 128, True), {**GPTQ, "sym": True, "group_size": 128}, ints(4, 128)),
    "gptq desc_act": (gptq(desc_act=True), GPTQ, ints(4, 32, True)),
    "gptq 8 bits": (gptq(8, 16), {**GPTQ, "bits": 8, "group_size": 16}, ints(8, 16, True)),
    "gptq v2": (gptq(2, -1, less=0), {**GPTQ, "bits": 2, "checkpoint_format": "gptq_v2"}, ints(4, 0, True)),
    "awq": (awq(), {"quant_method": "awq", "bits": 4, "group_size": 32}, ints(4, 32, True)),
    "mixed": (mixed, compressed_tensors(FLOAT, {"num_bits": 4, "group_size": 32}), ints(8, 0)),
}


def exported(source, tmp_path, name, extras=(), **changes):
    pack, config, _ = FORMATS[name]
    return tmp_path / "model", export(source, tmp_path / "model", pack, config | changes, extras)


def assert_served_as_stored(source, tmp_path, name):
    folder, reference = exported(source, tmp_path, name)
    expected = transformers_logits(reference, TOKENS)
    for _ in ("packed", "cached"):
        loaded = load(folder, auto=True)
        assert loaded.decision.scheme == FORMATS[name][2]
        assert mean_kl(expected, logits_of(loaded.forward, TOKENS)) < (5e-4 if rounds_inputs(loaded) else 1e-4)
    inventory = take_inventory(folder, name, read_headers(folder))
    assert (
        inventory.weights_bytes(inventory.stored_as.main_scheme(FP8, auto=True), loaded.decision.head)
        == loaded.weights_bytes
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_runs_as_it_is_stored(tiny, tmp_path, name):
    assert_served_as_stored(tiny("llama"), tmp_path, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autofp8", "deepseek", "gptq desc_act", "awq"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama"])
def test_scales_follow_their_rows_in_every_architecture(tiny, tmp_path, family, name):
    assert_served_as_stored(tiny(family), tmp_path, name)


@pytest.mark.parametrize("name", ["mixed", "gptq desc_act"])
def test_a_quantized_checkpoint_is_widened_on_request_or_without_kernels(tiny, tmp_path, monkeypatch, name):
    folder, reference = exported(tiny("llama"), tmp_path, name)
    assert_matches_transformers(folder, reference)
    monkeypatch.setattr(library, "load_fault", lambda: "The C kernels are unavailable")
    ours = logits_of(load(folder, None, warn=lambda message: None).forward, TOKENS)
    assert mean_kl(transformers_logits(reference, TOKENS), ours) < 1e-3


def test_only_another_format_rounds_a_checkpoint_again_and_says_so(tiny, tmp_path):
    folder, warnings = exported(tiny("llama"), tmp_path, "deepseek")[0], []
    assert load(folder, FP8).decision.scheme == load(folder, None).decision.scheme == BY_BLOCK
    assert load(folder, DEFAULT_INT4, warn=warnings.append).decision.scheme == DEFAULT_INT4
    assert "a second time" in warnings[0]


def test_the_weights_in_memory_are_the_size_that_is_reported(tmp_path):
    sizes = {"vocab_size": 288, "hidden_size": 192, "intermediate_size": 256}
    loaded = load(exported(save_tiny_model(tmp_path / "plain", "llama", **sizes), tmp_path, "awq")[0], None)
    arrays = [array for linear in loaded.model.weights.linears() for array in linear.arrays.values()]
    assert sum(array.nbytes for array in arrays) == loaded.weights_bytes


def test_static_scales_and_ceilings_reach_the_fp8_product(tiny, tmp_path):
    larger = {f"{ATTENTION}.k_proj.input_scale": torch.tensor([0.5])}
    folder = exported(tiny("llama"), tmp_path, "static")[0]
    edit_tensors(folder, larger)
    first = load(folder).model.weights.layers[0].linears
    assert (first["qkv"][0].input_scale, first["down"][0].input_scale) == (0.5, pytest.approx(0.02))
    folder = exported(tiny("llama"), tmp_path / "meta", "fbgemm", activation_scale_ub=3.0)[0]
    layer = load(folder).model.weights.layers[0].linears["down"][0]
    assert layer.input_ceiling == 3

    matrix = torch.ones(16, 16).to(exports.E4M3).view(torch.uint8)
    layer = replace(layer, rows=16, columns=16, arrays={"codes": matrix, "scales": torch.ones(16, 1)})
    x = torch.eye(1, 16) * 100
    assert torch_linear.scaled_mm(x, layer)[0, 0] == pytest.approx(3)
    assert torch_linear.scaled_mm(x, replace(layer, input_scale=0.125))[0, 0] == pytest.approx(448 / 8)


@pytest.mark.parametrize(
    ("names", "scheme"),
    [
        (("q_scale", "k_scale", "v_scale", "q_max"), {**FLOAT, "strategy": "attn_head"}),
        (("k_proj.k_scale", "v_proj.v_scale"), "FP8"),
        (("k_proj.output_scale", "v_proj.output_scale"), "static"),
        (("kv_scale",), FLOAT),
    ],
)
def test_an_fp8_cache_uses_the_checkpoints_scales(tiny, tmp_path, names, scheme):
    # Values far beyond e4m3's range, which the next matrix undoes.
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    tensors, factors = load_file(source / "model.safetensors"), {"q": 2**-10, "k": 2**10, "v": 2**10, "o": 2**-10}
    factors = {f"{ATTENTION}.{letter}_proj.weight": factor for letter, factor in factors.items()}
    edit_tensors(source, {name: tensors[name] * factor for name, factor in factors.items()})
    by_head = torch.tensor([12.0, 16.0]).view(2, 1, 1)
    scales = {f"{ATTENTION}.{name}": by_head if name[0] == "v" else torch.tensor(12.0) for name in names}
    folder, reference = exported(source, tmp_path, "autofp8", scales, kv_cache_scheme=scheme)

    warnings = []

    def error(expected_format, **settings):
        loaded = load(folder, warn=warnings.append, **settings)
        assert loaded.cache.format == expected_format
        return mean_kl(transformers_logits(reference, TOKENS), logits_of(loaded.forward, TOKENS))

    assert error("e4m3") < 0.01
    assert "has KV scales, but none for model.layers." in warnings.pop()  # only one layer was given any
    assert error("fp16", kv_cache_format="fp16") < 1e-4
    edit_tensors(folder, dict.fromkeys(scales))
    assert error("e4m3") > 0.1 and not warnings


def nan_codes(tensor):
    return torch.full_like(tensor.view(torch.uint8), 0xFF).view(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("dynamic", f"{UP}.weight_scale", None, "has no tensor"),
        ("dynamic", f"{UP}.weight_scale", lambda scales: scales[:-1], "fits no 300 by 144"),
        ("dynamic", f"{UP}.weight_scale", lambda scales: scales * torch.nan, "NaN"),
        ("dynamic", f"{UP}.weight", nan_codes, "NaN"),
        ("dynamic", f"{UP}.weight_global_scale", torch.ones(1), "no place for"),
        ("dynamic", "lm_head.weight_scale", torch.ones(263, 1), "no place for"),
        ("dynamic", f"{UP}.weight_zero_point", torch.ones(300, 1), "symmetric"),
        ("dynamic", f"{ATTENTION}.k_scale", torch.ones(3), "1 or 2 scales"),
        ("static", f"{UP}.input_scale", torch.zeros(1), "must be positive"),
        ("deepseek", f"{UP}.weight_scale_inv", lambda scales: scales[:, :1], "unlike the config"),
        ("w4a16", f"{UP}.weight_packed", None, "has no tensor"),
        ("w4a16", f"{UP}.weight_shape", torch.tensor([300, 143]), r"is \[300, 143\]"),
        ("gptq", f"{UP}.qzeros", lambda zeros: zeros + 1, "symmetric"),
        ("gptq", f"{UP}.g_idx", torch.zeros_like, "128 columns in each group"),
        ("awq", f"{UP}.qweight", lambda codes: codes[1:], "is no 300 by 144"),
        ("awq", f"{UP}.qzeros", None, "has no tensor"),
    ],
)
def test_a_damaged_export_is_refused_by_file_and_tensor(tiny, tmp_path, name, tensor, change, cause):
    folder = exported(tiny("llama"), tmp_path, name)[0]
    edit_tensors(
        folder, {tensor: change(load_file(folder / "model.safetensors")[tensor]) if callable(change) else change}
    )
    with pytest.raises(BadInputError, match=cause) as refusal:
        load(folder, None)
    assert tensor in str(refusal.value) and "model.safetensors" in str(refusal.value)


def test_a_key_scale_without_its_value_scale_is_refused(tiny, tmp_path):
    with pytest.raises(BadInputError, match=f"has no tensor {ATTENTION}.v_scale"):
        load(exported(tiny("llama"), tmp_path, "dynamic", {f"{ATTENTION}.k_scale": torch.ones(1)})[0])


def test_tensors_win_over_a_config_that_is_wrong_throughout(tiny, tmp_path):
    assert_matches_transformers(*exported(tiny("llama"), tmp_path, "gptq desc_act", group_size=128, desc_act=False))
    plain = shutil.copytree(tiny("llama"), tmp_path / "plain")
    edit_json(plain / "config.json", quantization_config=BLOCKS)
    assert load(plain, FP32).decision.scheme == FP32 and load(plain, auto=True).decision.scheme == FP8


@pytest.mark.parametrize(
    ("filename", "settings"),
    [("quantize_config.json", {"bits": 4, "group_size": 32}), ("hf_quant_config.json", {"quantization": {}})],
)
def test_settings_in_a_file_of_their_own(tiny, tmp_path, filename, settings):
    folder, reference = exported(tiny("llama"), tmp_path, "gptq desc_act" if "bits" in settings else "autofp8")
    edit_json(folder / "config.json", quantization_config=None)
    (folder / filename).write_text(json.dumps(settings))
    (folder / "model.safetensors").rename(folder / "model-4bit-32g.safetensors")
    assert_matches_transformers(folder, reference)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({**GPTQ, "bits": 1}, "bits 1"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "format": "gemv"}, "gemv"),
        (compressed_tensors({"type": "int", "num_bits": 4}, format="marlin-24"), "marlin-24"),
        (compressed_tensors({"type": "float", "num_bits": 4}), "float4"),
        (compressed_tensors(FLOAT, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed_tensors(FLOAT, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ],
)
def test_a_quantization_that_we_do_not_read_is_refused_from_the_config(tmp_path, settings, cause):
    with pytest.raises(BadInputError, match=f"{cause}.*does not read"):
        read_quantization({"quantization_config": settings}, tmp_path, "acme/model")


@pytest.mark.parametrize("family", ["gpt_neox", "gptj"])
def test_awqs_scaled_activation(tiny, tmp_path, family):
    folder, tokens = tmp_path / "awq", random_tokens(40)
    reference = export(tiny(family), folder, awq(), {"quant_method": "awq", "bits": 4, "group_size": 32})
    unscaled = transformers_logits(reference, tokens)
    stored, plain = (load_file(each / "model.safetensors") for each in (folder, reference))
    for name in [name for name in plain if name.endswith(("4h_to_h.weight", "fc_out.weight"))]:
        divisors = torch.linspace(0.4, 2, plain[name].shape[1])
        stored[f"{name.partition('.mlp.')[0]}.mlp.act.scales"], plain[name] = divisors, plain[name] / divisors
    for place, tensors in ((folder, stored), (reference, plain)):
        save_file({name: each.clone() for name, each in tensors.items()}, place / "model.safetensors", {"format": "pt"})
    expected = transformers_logits(reference, tokens)
    assert mean_kl(expected, logits_of(load(folder, None).forward, tokens)) < 1e-3 < mean_kl(expected, unscaled) / 10


def shared(pattern):
    return pytest.mark.parametrize("path", sorted(SHARED.glob(pattern)), ids=lambda path: path.parent.name + path.name)


@shared("checkpoints/*/expected.json")
def test_real_exports(path):
    folder, expected = path.parent, json.loads(path.read_text())
    adapter = folder if (folder / "adapter_config.json").exists() else None
    folder, tokens = folder.with_name("base-llama") if adapter else folder, expected["prompt_ids"]
    logprobs = logits_of(load(folder, None, kv_cache_format="fp16", adapter=adapter).forward, tokens).log_softmax(1)
    ours = logprobs[range(len(tokens) - 1), tokens[1:]]
    assert (ours - torch.tensor(expected["token_logprobs"][1:])).abs().mean() < 0.1
    flags = ["--adapter", adapter] if adapter else []
    summary = llama("run", folder, "Hi", "--max-tokens", 4, *flags).err
    assert ("fp8 KV cache" in summary) == ("attention" in folder.name)


@shared("samples/quant-configs/*.json")
def test_real_configs(path, tmp_path):
    kind, config = path.name.split(".")[-2], json.loads(path.read_text())
    if kind == "quantization_config":
        config = {kind: config}
    elif kind != "config":
        shutil.copy(path, tmp_path / f"{kind}.json")
    found = read_quantization(config, tmp_path, path.name)
    assert bool(found.method) == (path.name != "modelopt_llama3.1-70b.config.json")
    assert found.fp8_cache == (found.method == "modelopt")
