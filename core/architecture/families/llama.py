"""Llama, and the dense models that differ from it only a little."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    like_llama,
    numbers_in,
    read_attention,
    read_mlp,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.rope import NO_ROPE
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values


def llama(config: Values) -> ModelSpec:
    mlp = replace(read_mlp(config), has_bias=config.flag("mlp_bias", False))
    return like_llama(config, "Llama", with_attention_bias(read_attention(config), config), mlp)


def phi3(config: Values) -> ModelSpec:
    config = config.over(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    attention = replace(read_attention(config, config.number("partial_rotary_factor", 1)), qkv=("qkv_proj",))
    return like_llama(config, "Phi3", attention, replace(read_mlp(config), up=("gate_up_proj",)), windows(config))


def smollm3(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True)
    spec, period = llama(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does rotate.
    rotates = numbers_in(config, "no_rope_layers", [(layer + 1) % period for layer in range(len(spec.layers))])
    if len(rotates) < len(spec.layers):
        raise config.refuse("no_rope_layers", "an entry for each layer there")
    attention, sliding = spec.attentions[0], config.flag("use_sliding_window", False)
    layers = [
        replace(
            layer,
            mixer=replace(attention, rope=attention.rope if rotated else NO_ROPE, window=window if sliding else None),
        )
        for layer, rotated, window in zip(
            spec.layers, rotates, windows(config, lambda at: not rotates[at]), strict=False
        )
    ]
    return replace(spec, family="SmolLM3", layers=tuple(layers))
