"""Liquid's LFM2 and its mixture: short convolutions in most layers, and attention in the others."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    count_or_zero,
    layer_count,
    layer_kinds,
    numbers_in,
    read_attention,
    read_experts,
    read_model,
)
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.mixers import Mixer, ShortConvSpec
from llama_wizard.architecture.spec import LayerNorms, LayerSpec, ModelSpec, TensorNames
from llama_wizard.checkpoint.values import Values
from llama_wizard.memory import round_up

_NORMS = LayerNorms(mixer_input="operator_norm", feed_forward_input="ffn_norm")


def _with_defaults(config: Values) -> Values:
    return config.over(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)


def _mixers(config: Values) -> list[Mixer]:
    attention = replace(read_attention(config), output="out_proj", head_norms=("q_layernorm", "k_layernorm"))
    convolution = ShortConvSpec(
        channels=config.count("hidden_size"),
        taps=config.count("conv_L_cache", 3),
        has_bias=config.flag("conv_bias", False),
    )
    attending = numbers_in(config, "full_attn_idxs", list(range(layer_count(config))))
    kinds = layer_kinds(config, ("conv", "full_attention"), lambda at: "full_attention" if at in attending else "conv")
    return [convolution if kind == "conv" else attention for kind in kinds]


def _mlp(width: int) -> MlpSpec:
    return MlpSpec(width=width, module="feed_forward", up=("w1", "w3"), down="w2")


def _model(config: Values, family: str, layers: list[LayerSpec]) -> ModelSpec:
    return replace(
        read_model(config, family, layers),
        names=TensorNames(final_norm="embedding_norm"),
        norm_epsilon=config.number("norm_eps", 1e-5),
        tied_head=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )


def lfm2(config: Values) -> ModelSpec:
    config = _with_defaults(config).over(block_ffn_dim_multiplier=1.0)
    width = config.count("block_ff_dim", config.count("intermediate_size", 12288))
    # The config then gives the width that an MLP without a gate would have.
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            width = round_up(
                int(config.number("block_ffn_dim_multiplier") * width), config.count("block_multiple_of", 256)
            )
    return _model(config, "Lfm2", [LayerSpec(mixer=mixer, mlp=_mlp(width), norms=_NORMS) for mixer in _mixers(config)])


def lfm2_moe(config: Values) -> ModelSpec:
    config = _with_defaults(config)
    experts = replace(
        read_experts(config, "moe_intermediate_size", count=32, active=4),
        scoring="sigmoid",
        normalizes=config.flag("norm_topk_prob", True),
        sum_epsilon=1e-6,
        routed_scale=config.number("routed_scaling_factor", 1.0),
        router="feed_forward.gate",
        choice_bias="feed_forward.expert_bias" if config.flag("use_expert_bias", True) else None,
        module="feed_forward.experts",
        each=("w1", "w3", "w2"),
        fused=(("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"),),
    )
    dense, mlp = count_or_zero(config, "num_dense_layers", 2), _mlp(config.count("intermediate_size", 7168))
    layers = [
        LayerSpec(
            mixer=mixer, mlp=mlp if index < dense else None, experts=None if index < dense else experts, norms=_NORMS
        )
        for index, mixer in enumerate(_mixers(config))
    ]
    return _model(config, "Lfm2Moe", layers)
