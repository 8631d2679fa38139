"""IBM's Granite 3 and 4, but for those with Mamba layers: a Llama with four multipliers."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    SPLIT_PROJECTIONS,
    count_or_zero,
    layer_count,
    layer_kinds,
    read_activation,
    read_attention,
    read_experts,
    read_mlp,
    read_model,
    with_attention_bias,
)
from llama_wizard.architecture.feed_forward import ExpertsSpec, MlpSpec
from llama_wizard.architecture.rope import NO_ROPE
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values


def _model(
    config: Values, family: str, mlp: MlpSpec | None, experts: ExpertsSpec | None, rotates: bool = True
) -> ModelSpec:
    attention = with_attention_bias(read_attention(config), config)
    layer = LayerSpec(
        mixer=replace(
            attention, rope=attention.rope if rotates else NO_ROPE, score_scale=config.number("attention_multiplier", 1)
        ),
        mlp=mlp,
        experts=experts,
        branch_scale=config.number("residual_multiplier", 1),
    )
    return replace(
        read_model(config, family, [layer] * layer_count(config)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _experts(config: Values) -> ExpertsSpec:
    return replace(
        read_experts(config, "intermediate_size", count=8, active=2),
        router="block_sparse_moe.router.layer",
        module="block_sparse_moe.experts",
        renamed=("block_sparse_moe.router", "block_sparse_moe.experts"),
        fused=(
            ("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
            ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
    )


def _shared_mlp(config: Values, default: int) -> MlpSpec | None:
    if not (width := count_or_zero(config, "shared_intermediate_size", default)):
        return None
    up = ("gate_proj", "up_proj") if config.flag(SPLIT_PROJECTIONS, False) else ("input_linear",)
    return MlpSpec(width=width, activation=read_activation(config), module="shared_mlp", up=up, down="output_linear")


def granite(config: Values) -> ModelSpec:
    return _model(config, "Granite", replace(read_mlp(config), has_bias=config.flag("mlp_bias", False)), None)


def granitemoe(config: Values) -> ModelSpec:
    return _model(config, "GraniteMoe", None, _experts(config))


def granitemoeshared(config: Values) -> ModelSpec:
    return _model(config, "GraniteMoeShared", _shared_mlp(config, 0), _experts(config))


def granitemoehybrid(config: Values) -> ModelSpec:
    # Without a list, every layer is Mamba.
    layer_kinds(
        config.over(layer_types=["mamba"] * layer_count(config)), ("attention", "full_attention"), lambda layer: "mamba"
    )
    experts = _experts(config) if count_or_zero(config, "num_local_experts", 8) else None
    if not (mlp := _shared_mlp(config, 1024)):
        raise config.refuse("shared_intermediate_size", "a positive number there")
    return _model(config, "GraniteMoeHybrid", mlp, experts, rotates=config.get("position_embedding_type") == "rope")
