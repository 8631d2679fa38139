"""OpenAI's gpt-oss."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    read_attention,
    read_experts,
    read_model,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Values) -> ModelSpec:
    config = config.over(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        rope_parameters=_ROPE,
    )
    if config.get("swiglu_alpha", 1.702) != 1.702:
        raise config.unimplemented("swiglu_alpha")
    attention = replace(with_attention_bias(read_attention(config), config, default=True), has_sinks=True)
    experts = replace(
        read_experts(config, "intermediate_size", count=128, active=4),
        activation="clamped_swiglu",
        limit=config.number("swiglu_limit", 7.0),
        has_bias=True,
        router="mlp.router",
        fused_interleaved=True,
    )
    by_layer = windows(config, lambda layer: layer % 2 == 0)
    layers = [LayerSpec(mixer=replace(attention, window=window), experts=experts) for window in by_layer]
    return read_model(config, "GptOss", layers)
