"""A tiny model of each family, converted and quantized by llama.cpp's own tools, against transformers.

The reference needs the dequantized weights back in transformers' order. To learn that order without our own mapping,
each model is converted a second time, with every weight replaced by its own number.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from statistics import median

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_wizard.gguf.view import view_of
from support.engine import FP32, load, logits_alone, mean_kl, random_tokens, transformers_logits
from support.models import edit_json, save_tiny_model
from support.real_tools import LLAMA_CPP, call, from_conda_forge, llama_cpp_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(50)
# K-quants need widths that divide by 256. The converter cuts Gemma's embedding to 260 tokens.
SIZES = {"vocab_size": 260, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.04, "dtype": "float32"}
_HEADS = {"head_dim": 64}
_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 256}
_DELTA_NET = {**_HEADS, "linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
_SHARED = {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 64}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONG |= {"short_factor": [1 + at / 50 for at in range(24)], "long_factor": [1 + at / 5 for at in range(24)]}
_GEMMA_3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_GEMMA_4 = {**_HEADS, "global_head_dim": 128}
_GRANITE_4 = {"position_embedding_type": "rope", "shared_intermediate_size": 256}
_FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}

# By name: the family, its settings, and the converter's options. GGUF has no key for some settings, such as Mistral's
# window, Gemma 3's pattern or gpt-oss's limit, so those are as in the published models.
MODELS = {
    "llama": ("llama", {"rope_parameters": _LLAMA_3, "attention_bias": True}, {}),
    "llama-fused": ("llama", {"tie_word_embeddings": True, "attention_bias": True}, _FUSED),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "mixtral": ("mixtral", {"num_local_experts": 3}, {}),
    "ministral3": (
        "ministral3",
        {**_HEADS, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}},
        {},
    ),
    "smollm3": ("smollm3", {}, {}),
    "phi3": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 32, "sliding_window": 21}, {}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}, {}),
    "qwen3": ("qwen3", {"head_dim": 128}, {}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": []}, {}),
    "qwen3_next": ("qwen3_next", _SHARED, {}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET, {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _SHARED, {}),
    "gemma3": (
        "gemma3_text",
        {
            **_HEADS,
            "num_hidden_layers": 6,
            "intermediate_size": 32,
            "layer_types": None,
            "query_pre_attn_scalar": 64,
            "rope_parameters": _GEMMA_3_ROPES,
        },
        {},
    ),
    "gemma4": (
        "gemma4_text",
        {**_GEMMA_4, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 260, "num_experts": 3}
        | {"moe_intermediate_size": 32},
        {},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA_4, {}),
    "gpt_oss": ("gpt_oss", {**_HEADS, "num_local_experts": 3, "swiglu_limit": 7.0}, {}),
    "lfm2": ("lfm2", {"block_multiple_of": 256, "conv_bias": False}, {}),
    "lfm2_moe": ("lfm2_moe", _EXPERTS, {}),
    "granite": ("granite", {}, {}),
    "granitemoe": ("granitemoe", {"num_local_experts": 3}, {}),
    "granite4": ("granitemoehybrid", {**_GRANITE_4, "num_local_experts": 0, "num_experts_per_tok": 0}, {}),
    "granite4_moe": ("granitemoehybrid", {**_GRANITE_4, "num_local_experts": 3}, {}),
    "gpt_neox": ("gpt_neox", {}, {}),
}
# Where transformers 5 saves a config otherwise than the published models have it, which is what the converter reads.
AS_PUBLISHED = {
    "gpt_neox": {"rotary_pct": 0.25},
    "gemma4_unified": {"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
    "granite4": {"layer_types": ["attention"] * 2},
    "granite4_moe": {"layer_types": ["attention"] * 2},
}


def save_numbered(source, folder):
    shutil.copytree(source, folder)
    tensors, first = load_file(source / "model.safetensors"), 0
    for name, tensor in sorted(tensors.items()):
        tensors[name] = torch.arange(first, first := first + tensor.numel()).float().view(tensor.shape)
    assert first < 2**24  # float32 holds these exactly
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("converted"), []
    for name, (family, settings, options) in MODELS.items():
        folder = save_tiny_model(root / name / "original", family, **SIZES | settings)
        shutil.copyfile(folder / "config.json", root / name / "config.json")
        edit_json(folder / "config.json", **AS_PUBLISHED.get(name, {}))
        save_numbered(folder, root / name / "numbered")
        jobs += [(str(root / name / each), f"{root / name / each}.gguf", options) for each in ("original", "numbered")]
    source = llama_cpp_source()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(source / "gguf-py")])}
    script = Path(__file__).parents[1] / "support" / "llama_cpp_convert.py"
    call(sys.executable, "-P", script, json.dumps(jobs), env=environment)
    from_conda_forge(root / "llama.cpp", LLAMA_CPP)
    yield root


def save_dequantized(place):
    """The original model, with every weight that was rounded as the quantized file has it."""
    tensors = dict(sorted(load_file(place / "original" / "model.safetensors").items()))
    weights = torch.cat([tensor.flatten() for tensor in tensors.values()])
    numbers = {tensor.name: tensor.data for tensor in gguf.GGUFReader(place / "numbered.gguf").tensors}
    for tensor in gguf.GGUFReader(place / "quantized.gguf").tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            weights[torch.tensor(numbers[tensor.name]).long().flatten()] = values.flatten()
    parts = weights.split([tensor.numel() for tensor in tensors.values()])
    tensors = {
        name: part.view(tensor.shape).clone() for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }
    save_file(tensors, place / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_the_logits_of_its_dequantized_weights(converted, name):
    place = converted / name
    quantize = converted / "llama.cpp" / "bin" / "llama-quantize"
    call(quantize, place / "original.gguf", place / "quantized.gguf", "Q4_K_M", 1)
    save_dequantized(place)
    expected, view = transformers_logits(place, TOKENS), view_of(place / "quantized.gguf")
    widened = load(view, FP32, warn=print, threads=1)
    torch.testing.assert_close(logits_alone(widened, TOKENS), expected, atol=3e-4, rtol=1e-4)
    as_stored = load(view, None, warn=print, threads=1, caches_weights=False)
    assert "Q4_K" in as_stored.decision.label and as_stored.decision.backend == "native"
    logits = logits_alone(as_stored, TOKENS)
    # Rounded inputs can send a token to another expert where two nearly tie, which moves that token a long way.
    assert median(mean_kl(*pair) for pair in zip(expected.split(1), logits.split(1), strict=True)) < 1e-3
    assert mean_kl(expected, logits) < (1e-2 if any(layer.experts for layer in as_stored.spec.layers) else 2e-3)
