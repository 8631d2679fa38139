"""Gemma 3."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    HEAD_NORMS,
    read_activation,
    read_attention,
    read_model,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.rotary import read_rope
from llama_wizard.architecture.spec import LayerNorms, LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values

SANDWICH_NORMS = LayerNorms(
    mixer_result="post_attention_layernorm",
    feed_forward_input="pre_feedforward_layernorm",
    feed_forward_result="post_feedforward_layernorm",
)


def gemma3_text(config: Values) -> ModelSpec:
    config = config.over(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            raise config.unimplemented(key)
    attention = replace(
        with_attention_bias(read_attention(config), config),
        head_norms=HEAD_NORMS,
        score_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
    )
    ropes, head_dim = config.section("rope_parameters"), attention.head_dim
    full = config.section("rope_scaling").over(**ropes.section("full_attention").written)
    far = read_rope(config, full, head_dim, config.number("rope_theta", 1e6))
    near = read_rope(config, ropes.section("sliding_attention"), head_dim, config.number("rope_local_base_freq", 1e4))
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    mlp = MlpSpec(width=config.count("intermediate_size"), activation=activation)
    period = config.count("sliding_window_pattern", 6)
    layers = [
        LayerSpec(mixer=replace(attention, window=window, rope=near if window else far), mlp=mlp, norms=SANDWICH_NORMS)
        for window in windows(config, lambda layer: (layer + 1) % period > 0)
    ]
    spec = read_model(config, "Gemma3", layers)
    return replace(spec, norms_from_zero=True, embedding_scale=spec.hidden_size**0.5)
