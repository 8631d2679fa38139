"""Llama, and the dense models that differ from it only a little."""

from dataclasses import replace

from llama_wizard.architecture.families.common import like_llama, read_attention, read_mlp, windows, with_attention_bias
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values


def llama(config: Values) -> ModelSpec:
    mlp = replace(read_mlp(config), has_bias=config.flag("mlp_bias", False))
    return like_llama(config, "Llama", with_attention_bias(read_attention(config), config), mlp)


def mistral(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return like_llama(config, "Mistral", read_attention(config), read_mlp(config), windows(config))


def phi3(config: Values) -> ModelSpec:
    config = config.over(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    attention = replace(read_attention(config, config.number("partial_rotary_factor", 1)), qkv=("qkv_proj",))
    return like_llama(config, "Phi3", attention, replace(read_mlp(config), up=("gate_up_proj",)), windows(config))
