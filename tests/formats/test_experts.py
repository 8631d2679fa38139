"""Experts, fused or in modules, and 4-bit floats, as other programs store them and as `llama quantize` writes them."""

import functools
import json
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llama_wizard.architecture import spec_from
from llama_wizard.architecture.parts import ExpertsPart
from llama_wizard.checkpoint.quantization import MXFP4, NVFP4, read_quantization
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.declared import declared_head, declared_main, declared_scheme
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support.cli import llama
from support.engine import (
    FP8,
    FP32,
    assert_matches_transformers,
    load,
    logits_alone,
    random_tokens,
    transformers_logits,
)
from support.exports import (
    E4M3,
    awq,
    compressed_tensors,
    export,
    export_stacks,
    fp8,
    gptq,
    mxfp4,
    nvfp4,
    packed,
    save_pickles,
)
from support.models import RECENT_FAMILIES, edit_json, edit_tensors, save_adapter, save_byte_tokenizer, save_tiny_model

CONFIGS = Path(__file__).parents[3] / "shared" / "samples" / "model-configs"
TOKENS = random_tokens(40)
BY_TENSOR, BY_BLOCK = Scheme("e4m3", "tensor"), Scheme("e4m3", "block")
INT4, ZEROS = Scheme("int4", "group", 32), Scheme("int4", "group", 32, has_zeros=True)
ROW, TENSOR, BLOCK = (1, 0), (0, 0), (128, 128)
FLOAT4 = {"type": "float", "num_bits": 4}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# Groups of 32 divide these. As in the real models, one of the two stacks of gpt-oss and of Granite is square.
SIZES = {
    "gpt_oss": {"hidden_size": 96, "intermediate_size": 96},
    "granitemoe": {"hidden_size": 192, "intermediate_size": 96},
    "gemma4_text": {"hidden_size": 96, "moe_intermediate_size": 64},
    "qwen3_moe": {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 4},
}


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family, **SIZES[family]))


def fused(pack, endings, transposed=False):
    """Stacks each expert's tensors. `endings` gives what follows the stack's name, if not `_` and the usual name."""

    def store(name, stack):
        each, values = zip(*(pack(name, weight) for weight in stack), strict=True)
        tensors = {name + endings.get(key, f"_{key}"): torch.stack([own[key] for own in each]) for key in each[0]}
        swapped = {key: tensor.mT for key, tensor in tensors.items() if transposed and tensor.dim() == 3}
        return tensors | swapped, torch.stack(values)

    return store


def by_halves(pack):
    """The gate and the up projection are quantized apart, and then joined."""

    def joined(module, weight):
        if "gate_up" not in module:
            return pack(module, weight)
        (gate, gate_values), (up, up_values) = (pack(module, half) for half in weight.chunk(2))
        tensors = {key: (torch.cat if gate[key].dim() else torch.stack)([gate[key], up[key]]) for key in gate}
        return tensors, torch.cat([gate_values, up_values])

    return joined


def one_scale_for_all(name, stack):
    scale = stack.abs().max() / 448
    codes = (stack / scale).to(E4M3)
    return {name: codes.mT, f"{name}_weight_scale": scale, f"{name}_input_scale": scale}, codes.float() * scale


def gpt_oss_blocks(module, weight):
    tensors, values = mxfp4(module, weight)
    return {"blocks": tensors["weight_packed"].unflatten(1, (-1, 16)), "scales": tensors["weight_scale"]}, values


def in_modules(pack, module, interleaved=False):
    """As llm-compressor and ModelOpt split a stack."""

    def store(name, stack):
        layer, tensors, values = ".".join(name.split(".")[:3]), {}, stack.clone()
        half = stack.shape[1] // 2
        halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
        is_down = name.endswith(("down_proj", "output_linear"))
        cuts = {"down_proj": slice(None)} if is_down else dict(zip(("gate_proj", "up_proj"), halves, strict=True))
        for expert, weight in enumerate(stack):
            for part, rows in cuts.items():
                own, values[expert, rows] = pack(name, weight[rows])
                tensors |= {f"{layer}.{module}.{expert}.{part}.{key}": tensor for key, tensor in own.items()}
        return tensors, values

    return store


def split_biases(folder):
    changes = {}
    for name, biases in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj_bias"):
            cuts = {"gate": biases[:, 0::2], "up": biases[:, 1::2]} if "gate_up" in name else {"down": biases}
            changes[name] = None
            for part, rows in cuts.items():
                changes |= {f"{name.rpartition('.')[0]}.{at}.{part}_proj.bias": row for at, row in enumerate(rows)}
    edit_tensors(folder, changes)


BARE = {"weight": ""}
DOTTED = {key: f".{key}" for key in ("weight", "weight_scale", "weight_packed", "weight_shape", "weight_zero_point")}
ASYMMETRIC = compressed_tensors({"num_bits": 4, "group_size": 32, "symmetric": False})
STATIC = fp8(TENSOR, "scale_inv", activation_scale=torch.tensor(0.02))
# The family, how its stacks are stored, the config, and the scheme that they are then held in.
STACKS = {
    "gpt-oss as released": ("gpt_oss", fused(gpt_oss_blocks, {}), {"quant_method": "mxfp4"}, MXFP4),
    "modelopt nvfp4 by column": ("gpt_oss", fused(nvfp4(modelopt=True), BARE, transposed=True), MODELOPT, NVFP4),
    "modelopt fp8 with one scale": ("gpt_oss", one_scale_for_all, {"quant_algo": "FP8"}, BY_TENSOR),
    "gpt-oss in modules": ("gpt_oss", in_modules(packed(symmetric=False), "mlp.experts", True), ASYMMETRIC, ZEROS),
    "transformers' blocks": ("granitemoe", fused(fp8(BLOCK, "scale_inv"), {"weight": ".weight"}), BLOCKS, BY_BLOCK),
    "blocks by column": ("granitemoe", fused(fp8(BLOCK, "scale_inv"), BARE, transposed=True), BLOCKS, BY_BLOCK),
    "granite's rows": ("granitemoe", fused(fp8(ROW), DOTTED), compressed_tensors({"type": "float"}), FP8),
    "fused words": ("granitemoe", fused(packed(symmetric=False), DOTTED), ASYMMETRIC, ZEROS),
    "granite in modules": ("granitemoe", in_modules(gptq(), "block_sparse_moe.experts"), GPTQ, ZEROS),
    "mistral's static scales": ("gemma4_text", fused(STATIC, BARE), {"quant_method": "fp8"}, BY_TENSOR),
    "fp8 by halves": (
        "gemma4_text",
        fused(by_halves(fp8(TENSOR, shape=torch.squeeze)), BARE),
        {"quant_algo": "FP8"},
        BY_TENSOR,
    ),
    "nvfp4 by halves": ("gemma4_text", fused(by_halves(nvfp4(modelopt=True)), BARE), MODELOPT, NVFP4),
    "fused gptq": ("gemma4_text", fused(gptq(), {}), GPTQ, ZEROS),
    "gemma in modules": ("gemma4_text", in_modules(nvfp4(modelopt=True), "experts"), MODELOPT, NVFP4),
}


def exported_stacks(even, tmp_path, name):
    family, store, config, _ = STACKS[name]
    reference = export_stacks(even(family), tmp_path / "model", store, config, by_column=family == "gpt_oss")
    if name == "gpt-oss in modules":
        split_biases(tmp_path / "model")
    return tmp_path / "model", reference


def assert_close_by_token(found, expected, limit):
    """By the median, since any rounding sends a few tokens of a random model to other experts."""
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < limit


def assert_held_as(scheme, folder, reference):
    """The loader's scheme, that of a plan from the config, and the memory that the plan counts."""
    loaded, inventory = load(folder, auto=True), Checkpoint("tiny", folder).inventory
    held = loaded.model.weights.layers[1].linears
    assert held["experts_up"][0].scheme == held["experts_down"][0].scheme == scheme
    part = next(part for part in inventory.spec.layer_parts[1] if isinstance(part, ExpertsPart))
    assert declared_scheme(inventory.quantization, inventory.spec, part, 1) == scheme
    assert inventory.weights_bytes(loaded.decision.scheme, loaded.decision.head) == loaded.weights_bytes
    assert_close_by_token(logits_alone(loaded, TOKENS), transformers_logits(reference, TOKENS), 0.05)


@pytest.mark.parametrize("name", STACKS)
def test_experts_from_a_family_that_fuses_them(even, tmp_path, name):
    folder, reference = exported_stacks(even, tmp_path, name)
    assert_matches_transformers(folder, reference)
    assert_held_as(STACKS[name][3], folder, reference)


def nvidias_mixture(module, weight):
    return (fp8(TENSOR, shape=torch.squeeze) if "self_attn" in module else nvfp4(modelopt=True))(module, weight)


MIXED_LAYERS = {"model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"}, "self_attn": {"quant_algo": "FP8"}}
MODULES = {
    "qwen's blocks": (fp8(BLOCK, "weight_scale_inv"), BLOCKS, BY_BLOCK),
    "nvfp4": (nvfp4(), compressed_tensors({**FLOAT4, "group_size": 16}, format="nvfp4-pack-quantized"), NVFP4),
    "mxfp4": (mxfp4, compressed_tensors({**FLOAT4, "group_size": 32}, format="mxfp4-pack-quantized"), MXFP4),
    "nvfp4 and fp8": (nvidias_mixture, {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}, NVFP4),
    "awq": (awq(), {"quant_method": "awq", "bits": 4, "group_size": 32}, ZEROS),
    "gptq": (gptq(symmetric=True), {**GPTQ, "sym": True}, INT4),
    "gptq desc_act": (gptq(desc_act=True), {**GPTQ, "desc_act": True}, DEFAULT_INT8),
    "actorder": (
        packed(actorder=True),
        compressed_tensors({"num_bits": 4, "group_size": 32, "actorder": "group"}),
        DEFAULT_INT8,
    ),
}


def exported_modules(even, tmp_path, name, **changes):
    pack, config, _ = MODULES[name]

    def all_but_routers(module, weight):
        return None if module.endswith(".gate") else pack(module, weight)

    return tmp_path / "model", export(even("qwen3_moe"), tmp_path / "model", all_but_routers, config | changes)


@pytest.mark.parametrize("name", MODULES)
def test_dense_layers_and_experts_in_modules(even, tmp_path, name):
    folder, reference = exported_modules(even, tmp_path, name)
    if MODULES[name][2] != DEFAULT_INT8:
        assert_matches_transformers(folder, reference)
    assert_held_as(MODULES[name][2], folder, reference)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_plain_stacks_in_the_other_order_of_axes_and_in_a_pickle(even, tmp_path, family):
    folder = shutil.copytree(even(family), tmp_path / "model")
    stacks = {name: each.mT for name, each in load_file(folder / "model.safetensors").items() if each.dim() == 3}
    edit_tensors(folder, stacks)
    assert_matches_transformers(folder, even(family))
    assert_matches_transformers(save_pickles(folder, tmp_path / "pickled"), even(family))


def test_mxfp4_is_decoded_as_transformers_does(even, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, name = exported_stacks(even, tmp_path, "gpt-oss as released")[0], "model.layers.1.mlp.experts.gate_up_proj"
    blocks, scales = torch.randint(256, (5, 192, 3, 16)).byte(), torch.randint(100, 140, (5, 192, 3)).byte()
    edit_tensors(folder, {f"{name}_blocks": blocks, f"{name}_scales": scales})
    checkpoint = Checkpoint("tiny", folder)
    ours = torch.stack([checkpoint.weight(each) for each in checkpoint.model.layers[1].experts["experts_up"].matrices])
    assert torch.equal(ours.mT, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def test_nvfp4_is_decoded_as_compressed_tensors_does(even, tmp_path):
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    checkpoint = Checkpoint("tiny", exported_modules(even, tmp_path, "nvfp4")[0])
    (stored,), tensors = checkpoint.model.layers[0].linears["down"], load_file(checkpoint.files[0])
    own = {name.rpartition(".")[2]: each for name, each in tensors.items() if name.startswith(f"{stored.name}.")}
    theirs = NVFP4PackedCompressor.decompress(own, preset_name_to_scheme("NVFP4", ["Linear"]))["weight"]
    torch.testing.assert_close(checkpoint.weight(stored).bfloat16(), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss as released", "gpt-oss in modules", "granite's rows"])
def test_an_adapter_for_quantized_experts_matches_peft(even, tmp_path, name):
    folder, reference = exported_stacks(even, tmp_path, name)
    targets = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected = save_adapter(reference, tmp_path / "adapter", **targets)(torch.tensor([TOKENS])).logits[0].detach()
    exact, as_stored = (
        logits_alone(load(folder, scheme, adapter=tmp_path / "adapter", warn=lambda message: None), TOKENS)
        for scheme in (FP32, None)
    )
    torch.testing.assert_close(exact, expected, atol=5e-4, rtol=1e-4)
    assert_close_by_token(as_stored, expected, 0.1)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("gpt-oss as released", "_scales", None, r"has no tensor .*down_proj\.weight_scale"),
        ("gpt-oss as released", "_bias", None, "has no tensor .*down_proj_bias"),
        ("gpt-oss as released", "_scales", lambda scales: scales[:4], "implies 5 experts"),
        ("gpt-oss as released", "_scales", lambda scales: scales[..., :2], r"_scales\[0\] has shape \[96, 2\]"),
        ("gpt-oss as released", "_scales", lambda scales: scales | 255, "NaN"),
        ("gpt-oss as released", "_weight_scale_2", lambda _: torch.ones(5), "has no use"),
        ("modelopt nvfp4 by column", "_weight_scale_2", None, "has no tensor .*weight_scale_2"),
        ("modelopt nvfp4 by column", "_weight_scale_2", torch.zeros_like, "must be positive"),
    ],
)
def test_damaged_experts_are_refused(even, tmp_path, name, ending, change, cause):
    folder, tensor = exported_stacks(even, tmp_path, name)[0], f"model.layers.1.mlp.experts.down_proj{ending}"
    edit_tensors(folder, {tensor: change and change(load_file(folder / "model.safetensors").get(tensor))})
    with pytest.raises(BadInputError, match=cause):
        load(folder, None)


def test_a_config_that_hides_activation_order_is_named_as_the_fault(even, tmp_path):
    with pytest.raises(BadInputError, match="though the config says"):
        load(exported_modules(even, tmp_path, "gptq desc_act", desc_act=False)[0], None)


def declared(config, folder, layer):
    """The schemes of one layer's products by role, with the head's and the main one."""
    spec, quantization = spec_from(config, "model"), read_quantization(config, folder, "model")
    found = {part.role: declared_scheme(quantization, spec, part, at) for at, part in spec.products if at == layer}
    return found | {"head": declared_head(quantization, spec), "main": declared_main(quantization, spec)}


@pytest.mark.parametrize(
    ("settings", "attention", "experts", "head"),
    [
        ({"quant_method": "mxfp4"}, None, MXFP4, None),
        ({**BLOCKS, "modules_to_not_convert": ["model.layers.*.self_attn", "mlp.gate"]}, None, BY_BLOCK, None),
        ({**MODELOPT, "exclude_modules": ["model.layers.1.mlp*"]}, NVFP4, None, None),
        ({**GPTQ, "lm_head": True, "dynamic": {"-:.*attn.*": {}}}, None, ZEROS, ZEROS),
        ({**GPTQ, "quant_method": "auto-round", "extra_config": {"q_proj": {"bits": 16}}}, None, ZEROS, None),
        ({**ASYMMETRIC, "ignore": ["re:.*q_proj$", "model.layers.1.mlp", "re:("]}, None, ZEROS, None),
        (
            compressed_tensors(config_groups={"FP8_DYNAMIC": ["re:.*experts"], "W4A16": ["lm_head"]}),
            None,
            FP8,
            Scheme("int4", "group", 128),
        ),
    ],
)
def test_what_a_config_says_is_quantized(even, tmp_path, settings, attention, experts, head):
    shutil.copy(even("qwen3_moe") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    found = declared(json.loads((tmp_path / "config.json").read_text()), tmp_path, 1)
    assert [found[role] for role in ("qkv", "experts_up", "head", "router")] == [attention, experts, head, None]


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the publishers' configs")
@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("openai--gpt-oss-20b", {"main": MXFP4, "qkv": None, "experts_down": MXFP4, "head": None}),
        ("Qwen--Qwen3-30B-A3B-FP8", {"main": BY_BLOCK, "qkv": BY_BLOCK, "experts_up": BY_BLOCK, "head": None}),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", {"main": NVFP4, "qkv": None, "up": None, "experts_up": NVFP4}),
        ("nvidia--Gemma-4-31B-IT-NVFP4", {"main": NVFP4, "qkv": None, "up": NVFP4}),
        ("nvidia--Qwen3.6-27B-NVFP4", {"main": NVFP4, "qkv": BY_TENSOR, "down": NVFP4, "head": NVFP4}),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", {"main": NVFP4, "qkv": BY_TENSOR, "up": NVFP4, "experts_up": NVFP4}),
    ],
)
def test_what_publishers_configs_say_is_quantized(tmp_path, name, schemes):
    found = declared(json.loads((CONFIGS / f"{name}_config.json").read_text()), tmp_path, 3)
    assert {role: found[role] for role in schemes} == schemes


def quantized(source, output, *flags):
    """Returns the command's warnings, the tensors that it wrote, and their config."""
    notes = llama("quantize", source, "--output", output, "--no-quality", *flags).err
    config = json.loads((output / "config.json").read_text())
    return notes, load_file(output / "model.safetensors"), config["quantization_config"]


def assert_config_tells_the_truth(folder):
    inventory = Checkpoint("tiny", folder).inventory
    for index, layer in enumerate(inventory.model.layers):
        for part in inventory.spec.layer_parts[index]:
            if matrices := layer.linears.get(part.role) or (
                part.role in layer.experts and layer.experts[part.role].matrices
            ):
                stored = matrices[0].scheme if matrices[0].scales else None
                assert declared_scheme(inventory.quantization, inventory.spec, part, index) == stored, part.role


@pytest.mark.slow
@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_each_recent_family_is_written_and_read_back(tiny, tmp_path, family):
    _, tensors, config = quantized(tiny(family), tmp_path / "out", "--quantization", "int8")
    experts = [name for name in tensors if ".experts." in name and name.endswith("weight_packed")]
    spec = Checkpoint("tiny", tiny(family)).spec
    assert len(experts) == sum(3 * layer.experts.count for layer in spec.layers if layer.experts)
    for name, tensor in tensors.items():
        if re.search(r"(router(\.\w+)?|\.gate|expert_gate|in_proj_b?a|in_proj_b)\.weight", name):
            assert tensor.dtype == torch.bfloat16 and name.removesuffix(".weight") in config["ignore"]
    found, expected = (logits_alone(load(each, FP32), TOKENS) for each in (tmp_path / "out", tiny(family)))
    assert_close_by_token(found, expected, 0.08)
    assert_config_tells_the_truth(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_transformers_reads_the_experts_that_we_write(even, tmp_path, quantization):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    quantized(even("qwen3_moe"), tmp_path / "out", "--quantization", quantization)
    settings = {"dtype": torch.float32, "quantization_config": CompressedTensorsConfig(dequantize=True)}
    with warnings.catch_warnings(action="ignore"):
        expected = AutoModelForCausalLM.from_pretrained(tmp_path / "out", **settings)(torch.tensor([TOKENS])).logits[0]
    assert_close_by_token(logits_alone(load(tmp_path / "out", FP32), TOKENS), expected.detach(), 0.02)


def test_a_layers_experts_are_written_in_one_scheme_that_suits_both_widths(even, tmp_path):
    notes, tensors, config = quantized(even("granitemoe"), tmp_path / "out", "--quantization", "int8")
    assert tensors["model.layers.0.block_sparse_moe.experts.4.gate_proj.weight_scale"].shape == (96, 192 // 32)
    assert "down_proj has 96 columns" in notes
    assert len(config["config_groups"]["group_1"]["targets"]) == 2  # a pattern for each layer


def test_skipped_experts_stay_fused_unless_others_of_their_layer_are_quantized(even, tmp_path):
    flags = ["--skip", "layers.0.mlp.experts", "--skip", "layers.1.mlp.experts.2.up_proj"]
    notes, tensors, _ = quantized(even("gpt_oss"), tmp_path / "out", *flags)
    source, stack = load_file(even("gpt_oss") / "model.safetensors"), "model.layers.{}.mlp.experts.gate_up_proj"
    assert torch.equal(tensors[stack.format(0)], source[stack.format(0)])
    assert torch.equal(tensors["model.layers.1.mlp.experts.2.up_proj.weight"], source[stack.format(1)][2, :, 1::2].T)
    assert "vLLM won't load this" in notes
    found = logits_alone(load(tmp_path / "out", None), TOKENS)
    assert_close_by_token(found, transformers_logits(even("gpt_oss"), TOKENS), 0.2)


def test_an_adapter_is_merged_into_the_experts_that_are_written(even, tmp_path):
    targets = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected = save_adapter(even("gpt_oss"), tmp_path / "adapter", **targets)(torch.tensor([TOKENS])).logits[0]
    quantized(even("gpt_oss"), tmp_path / "out", "--quantization", "int8", "--adapter", tmp_path / "adapter")
    assert_close_by_token(logits_alone(load(tmp_path / "out", FP32), TOKENS), expected.detach(), 0.03)


@pytest.mark.slow
def test_a_wrapped_mixture_is_written_with_its_vision_tower_left_plain(even, tmp_path):
    from transformers import AutoModelForImageTextToText, Qwen3VLMoeConfig

    text = json.loads((even("qwen3_moe") / "config.json").read_text()) | {"model_type": "qwen3_vl_moe_text"}
    text |= {"head_dim": 24, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).bfloat16()
    model.save_pretrained(tmp_path / "source")
    save_byte_tokenizer(tmp_path / "source")
    _, tensors, _ = quantized(tmp_path / "source", tmp_path / "out", "--quantization", "{type: int8, group_size: 32}")
    assert "model.language_model.layers.1.mlp.experts.4.down_proj.weight_packed" in tensors
    assert {each.dtype for name, each in tensors.items() if "visual" in name} == {torch.bfloat16}
    expected = model.float()(torch.tensor([TOKENS])).logits[0].detach()
    loaded = load(tmp_path / "out", FP32, warn=lambda message: None)
    assert_close_by_token(logits_alone(loaded, TOKENS), expected, 0.03)
    assert_config_tells_the_truth(tmp_path / "out")
