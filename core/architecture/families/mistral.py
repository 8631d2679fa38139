"""Mistral's models."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    like_llama,
    read_attention,
    read_experts,
    read_mlp,
    read_model,
    windows,
)
from llama_wizard.architecture.mixers import QueryGrowth
from llama_wizard.architecture.rotary import rope_section
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return like_llama(config, "Mistral", read_attention(config), read_mlp(config), windows(config))


def ministral3(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=8, head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5)
    if not rope_section(config).written:
        config = Values(config.written | {"rope_parameters": _MINISTRAL_ROPE}, config.source)
    attention, rope = read_attention(config), rope_section(config)
    if rope.get("llama_4_scaling_beta"):
        growth = QueryGrowth(rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings"))
        attention = replace(attention, query_growth=growth)
    return like_llama(config, "Ministral3", attention, read_mlp(config), windows(config))


def mixtral(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6)
    experts = replace(
        read_experts(config, "intermediate_size", count=8, active=2),
        router="block_sparse_moe.gate",
        module="block_sparse_moe.experts",
        renamed=("mlp.gate", "mlp.experts"),
        each=("w1", "w3", "w2"),
        fused=(("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),),
    )
    attention = read_attention(config)
    layers = [LayerSpec(mixer=replace(attention, window=window), experts=experts) for window in windows(config)]
    return read_model(config, "Mixtral", layers)
