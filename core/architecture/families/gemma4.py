"""Gemma 4, in all its sizes."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    HEAD_NORMS,
    count_or_zero,
    read_activation,
    read_attention,
    read_experts,
    read_model,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.families.gemma import SANDWICH_NORMS
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rotary import read_rope
from llama_wizard.architecture.spec import LayerInputs, LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_MIXTURE_NORMS = replace(
    SANDWICH_NORMS,
    mlp_result="post_feedforward_layernorm_1",
    experts_input="pre_feedforward_layernorm_2",
    experts_result="post_feedforward_layernorm_2",
)


def _layer_config(config: Values, index: int, is_full: bool) -> Values:
    """Full-attention layers have wider heads. Newer configs list that layer by layer."""
    if config.get("per_layer_config") is None:
        own = {"head_dim": config.count("global_head_dim", 512)} if is_full else {}
        if is_full and config.flag("attention_k_eq_v", False) and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    else:
        listed = config.section("per_layer_config")
        key = next((key for key in listed.written if key.lstrip("0") == str(index).lstrip("0")), "")
        own = listed.section(key).written
        if not own.keys() <= {"head_dim", "num_key_value_heads"}:
            raise config.unimplemented("per_layer_config")
    return Values(config.written | own, config.source)


def _attention(config: Values, index: int, window: int | None) -> AttentionSpec:
    own = _layer_config(config, index, is_full=window is None)
    attention = with_attention_bias(read_attention(own), own)
    rope = config.section("rope_parameters").section("sliding_attention" if window else "full_attention")
    return replace(
        attention,
        rope=read_rope(own, rope, attention.head_dim, 1e4),
        score_scale=1.0,  # the weights of the q and k norms set the scale
        window=window,
        head_norms=HEAD_NORMS,
        norms_values=True,
        values_from_keys=window is None and config.flag("attention_k_eq_v", False),
    )


def _attentions(config: Values) -> list[AttentionSpec]:
    """The last layers of the small models read the cache of the last layer of their kind that has one."""
    by_layer = [*windows(config, lambda layer: (layer + 1) % 6 > 0)[:-1], None]  # the last layer always sees everything
    attentions = [_attention(config, index, window) for index, window in enumerate(by_layer)]
    own = len(attentions) - count_or_zero(config, "num_kv_shared_layers")
    sources = {window: index for index, window in enumerate(by_layer[: max(own, 0)])}
    if sources.keys() != set(by_layer):
        raise config.refuse("num_kv_shared_layers", "a number that leaves a layer of each kind with a cache of its own")
    return attentions[:own] + [
        replace(attentions[sources[window]], kv_source=sources[window]) for window in by_layer[own:]
    ]


def gemma4_text(config: Values) -> ModelSpec:
    config = config.over(**_DEFAULTS)
    if config.get("use_bidirectional_attention") == "all":
        raise config.refuse("use_bidirectional_attention", "a causal language model")
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    inputs_width = count_or_zero(config, "hidden_size_per_layer_input")
    if inputs_width and config.count("vocab_size_per_layer_input", 262144) != config.count("vocab_size"):
        raise config.unimplemented("hidden_size_per_layer_input")
    layer = LayerSpec(
        mixer=read_attention(config),
        norms=SANDWICH_NORMS,
        inputs=LayerInputs(inputs_width, activation) if inputs_width else None,
        output_scale="layer_scalar",
    )
    if config.flag("enable_moe_block", False):
        experts = replace(
            read_experts(config, "moe_intermediate_size", count=128, active=8, active_key="top_k_experts"),
            activation=activation,
            router="router.proj",
            expert_scales="router.per_expert_scale",
            module="experts",
            fused=(("experts.gate_up_proj", "experts.down_proj"),),
        )
        layer = replace(layer, experts=experts, norms=_MIXTURE_NORMS, router_norm="router.scale")

    def mlp_beside(attention: AttentionSpec) -> MlpSpec:
        is_doubled = attention.kv_source is not None and config.flag("use_double_wide_mlp", False)
        return MlpSpec(width=config.count("intermediate_size") * (2 if is_doubled else 1), activation=activation)

    spec = read_model(
        config, "Gemma4", [replace(layer, mixer=each, mlp=mlp_beside(each)) for each in _attentions(config)]
    )
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else 0.0
    return replace(spec, embedding_scale=spec.hidden_size**0.5, logit_cap=cap)


def gemma4_unified_text(config: Values) -> ModelSpec:
    """The same layers, with neither per-layer embeddings nor experts."""
    config = config.over(max_position_embeddings=262144, sliding_window=1024)
    plain = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return replace(gemma4_text(Values(config.written | plain, config.source)), family="Gemma4Unified")
