"""The Qwen models."""

from dataclasses import replace

from llama_wizard.architecture.families.common import (
    HEAD_NORMS,
    SPLIT_PROJECTIONS,
    layer_count,
    layer_kinds,
    like_llama,
    numbers_in,
    read_activation,
    read_attention,
    read_experts,
    read_mlp,
    read_model,
    windows,
    with_attention_bias,
)
from llama_wizard.architecture.feed_forward import ExpertsSpec, MlpSpec
from llama_wizard.architecture.mixers import DeltaNetSpec, Mixer
from llama_wizard.architecture.spec import LayerSpec, ModelSpec, TensorNames
from llama_wizard.checkpoint.values import Values

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_HYBRID_DEFAULTS = {"num_key_value_heads": 2, "max_position_embeddings": 32768, "head_dim": 256}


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


def _mixture_layers(
    config: Values, mixers: list[Mixer], experts: ExpertsSpec, shared: MlpSpec | None
) -> list[LayerSpec]:
    """The config may keep some layers dense."""
    step, dense = config.count("decoder_sparse_step", 1), numbers_in(config, "mlp_only_layers", [])
    return [
        LayerSpec(mixer=mixer, mlp=read_mlp(config))
        if index in dense or (index + 1) % step
        else LayerSpec(mixer=mixer, mlp=shared, experts=experts)
        for index, mixer in enumerate(mixers)
    ]


def _qwen3_mixture(config: Values, family: str, experts: ExpertsSpec) -> ModelSpec:
    attention = replace(with_attention_bias(read_attention(config), config), head_norms=HEAD_NORMS)
    if config.flag("use_sliding_window", False) and config.get("sliding_window"):
        attention = replace(attention, window=config.count("sliding_window"))
    return read_model(config, family, _mixture_layers(config, [attention] * layer_count(config), experts, None))


def qwen3_moe(config: Values) -> ModelSpec:
    config = config.over(**_DEFAULTS | {"num_key_value_heads": 4})
    experts = read_experts(config, "moe_intermediate_size", count=128, active=8)
    return _qwen3_mixture(config, "Qwen3Moe", replace(experts, normalizes=config.flag("norm_topk_prob", False)))


def qwen2_vl_text(config: Values) -> ModelSpec:
    return qwen2(config.over(rope_theta=1e6))


def qwen3_vl_text(config: Values) -> ModelSpec:
    return qwen3(config.over(rope_theta=5e5, max_position_embeddings=128000))


def qwen3_vl_moe_text(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=16, rope_theta=5e5, max_position_embeddings=128000)
    experts = read_experts(config, "moe_intermediate_size", count=60, active=4)
    return _qwen3_mixture(config, "Qwen3VLMoe", experts)


def _hybrid_mixers(config: Values, by_key_head: bool = False) -> list[Mixer]:
    """Gated DeltaNet in most layers, and gated attention in the others."""
    if read_activation(config) != "silu":  # the convolution's too
        raise config.unimplemented("hidden_act")
    attention = with_attention_bias(read_attention(config, config.number("partial_rotary_factor", 0.25)), config)
    attention = replace(attention, head_norms=HEAD_NORMS, has_gate=True)
    recurrent = DeltaNetSpec(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
        fuses_inputs=by_key_head and not config.flag(SPLIT_PROJECTIONS, False),
        fuses_rates=by_key_head,
    )
    if recurrent.value_heads % recurrent.key_heads:
        raise config.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads there")
    period, linear, full = config.count("full_attention_interval", 4), "linear_attention", "full_attention"
    kinds = layer_kinds(config, (linear, full), lambda layer: linear if (layer + 1) % period else full)
    return [recurrent if kind == linear else attention for kind in kinds]


def _shared_expert(config: Values) -> MlpSpec:
    width = config.count("shared_expert_intermediate_size", 512)
    return MlpSpec(width=width, module="mlp.shared_expert", result_gate="mlp.shared_expert_gate")


def _hybrid(config: Values, family: str, layers: list[LayerSpec]) -> ModelSpec:
    # A text-only save may keep the prefix that it had beside its vision tower.
    names = TensorNames(roots=("model.", "model.language_model.", ""))
    return replace(read_model(config, family, layers), names=names, norms_from_zero=True)


def qwen3_next(config: Values) -> ModelSpec:
    config = config.over(**_HYBRID_DEFAULTS)
    experts = read_experts(config, "moe_intermediate_size", count=512, active=10)
    experts = replace(experts, normalizes=config.flag("norm_topk_prob", True))
    mixers = _hybrid_mixers(config, by_key_head=True)
    return _hybrid(config, "Qwen3Next", _mixture_layers(config, mixers, experts, _shared_expert(config)))


def qwen3_5_text(config: Values) -> ModelSpec:
    config = config.over(**_HYBRID_DEFAULTS | {"num_key_value_heads": 4})
    mlp = read_mlp(config)
    return _hybrid(config, "Qwen3_5", [LayerSpec(mixer=mixer, mlp=mlp) for mixer in _hybrid_mixers(config)])


def qwen3_5_moe_text(config: Values) -> ModelSpec:
    config = config.over(**_HYBRID_DEFAULTS)
    experts, shared = read_experts(config, "moe_intermediate_size", count=256, active=8), _shared_expert(config)
    layers = [LayerSpec(mixer=mixer, mlp=shared, experts=experts) for mixer in _hybrid_mixers(config)]
    return _hybrid(config, "Qwen3_5Moe", layers)
