"""The Qwen models."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    HEAD_NORMS,
    like_llama,
    read_attention,
    read_mlp,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def _windows(config: Values) -> list[int | None] | None:
    if not config.flag("use_sliding_window", False):
        return None
    first = 0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
    return windows(config, lambda layer: layer >= first)


def qwen2(config: Values) -> ModelSpec:
    config = config.over(**_DEFAULTS)
    attention = replace(read_attention(config), qkv_bias=True)
    return like_llama(config, "Qwen2", attention, read_mlp(config), _windows(config))


def qwen3(config: Values) -> ModelSpec:
    config = config.over(**_DEFAULTS, head_dim=128)
    attention = replace(with_attention_bias(read_attention(config), config), head_norms=HEAD_NORMS)
    return like_llama(config, "Qwen3", attention, read_mlp(config), _windows(config))
