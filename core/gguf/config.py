"""A GGUF header, as the config.json that transformers would have for the model.

Where a header leaves a setting out, it is what llama.cpp assumes for that architecture.
"""

from collections.abc import Callable
from typing import Any

from llama_wizard.architecture.families.common import SPLIT_PROJECTIONS
from llama_wizard.errors import BadInputError
from llama_wizard.gguf.header import Header
from llama_wizard.gguf.settings import USE_ANOTHER_PROGRAM, Settings

Config = dict[str, Any]

_KV_HEADS = "attention.head_count_kv"
_SIGMOID_GATING = 2
_GEMMA_3_27B_LAYERS = 62
_GEMMA_3_LONG_CONTEXT = 131072
_STOPPED = 1e20  # a rotary factor above this stands for a frequency of zero


def _head_dim(settings: Settings) -> int:
    usual = settings.count("embedding_length") // settings.alike("attention.head_count")
    return settings.count("attention.key_length", usual)


def _sizes(settings: Settings, model_type: str) -> Config:
    return {
        "model_type": model_type,
        "vocab_size": settings.rows("token_embd.weight"),
        "hidden_size": settings.count("embedding_length"),
        "intermediate_size": settings.width("ffn_down") or settings.columns("blk.0.ffn_down_exps.weight"),
        "num_hidden_layers": len(settings.layers),
        "num_attention_heads": settings.alike("attention.head_count"),
        "max_position_embeddings": settings.count("context_length"),
        "tie_word_embeddings": not settings.has("output.weight"),
    }


def _rotated_share(settings: Settings) -> float:
    head_dim = _head_dim(settings)
    rotated = settings.count("rope.dimension_count", head_dim)
    # The half keeps the product with head_dim from rounding down to one less.
    return 1.0 if rotated == head_dim else (rotated + 0.5) / head_dim


def _dense(settings: Settings, model_type: str, theta: float = 1e4) -> Config:
    return _sizes(settings, model_type) | {
        "num_key_value_heads": settings.alike(_KV_HEADS, settings.alike("attention.head_count")),
        "head_dim": _head_dim(settings),
        "partial_rotary_factor": _rotated_share(settings),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": settings.rope(theta),
        "sliding_window": None,
    }


def _experts(settings: Settings) -> Config:
    return {
        "num_local_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.width("ffn_down_exps"),
        "norm_topk_prob": settings.flag("norm_top_k_prob", True),  # only Ollama writes this key
    }


def _window_kinds(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _plain(model_type: str) -> Callable[[Settings], Config]:
    return lambda settings: _dense(settings, model_type)


def _mixture(model_type: str) -> Callable[[Settings], Config]:
    return lambda settings: _dense(settings, model_type) | _experts(settings)


def _llama(settings: Settings) -> Config:
    """Mistral 7B and Mixtral are converted as Llama, without any sliding window."""
    return _mixture("mixtral")(settings) if settings.get("expert_count") else _dense(settings, "llama")


def _mistral3(settings: Settings) -> Config:
    config = _dense(settings, "ministral3")
    if settings.get("attention.temperature_scale"):
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": settings.number("attention.temperature_scale"),
            "original_max_position_embeddings": settings.count("rope.scaling.original_context_length"),
        }
    return config


def _smollm3(settings: Settings) -> Config:
    return _dense(settings, "smollm3") | {
        "no_rope_layers": list(map(int, settings.pattern("attention.rope_pattern", 4)))
    }


def _phi3(settings: Settings) -> Config:
    config = _dense(settings, "phi3")
    context = config["max_position_embeddings"]
    window = settings.count("attention.sliding_window") if settings.get("attention.sliding_window") else context
    return config | {
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length", context),
        "sliding_window": window if window < context else None,
    }


def _gpt_neox(settings: Settings) -> Config:
    return _sizes(settings, "gpt_neox") | {
        "rotary_pct": _rotated_share(settings),
        "rope_parameters": settings.rope(),
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": settings.flag("use_parallel_residual", True),
    }


def _gpt_oss(settings: Settings) -> Config:
    # Ollama's files leave out the kind of scaling, and all older files that its range is not rounded.
    settings.written = {"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False} | settings.written
    return _mixture("gpt_oss")(settings) | {
        "sliding_window": settings.count("attention.sliding_window"),
        "layer_types": _window_kinds(settings.pattern("attention.sliding_window_pattern", 2)),
    }


def _granite(settings: Settings) -> Config:
    if 0 in settings.by_layer(_KV_HEADS, 1):
        raise settings.unsupported("has Mamba layers")
    if not settings.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for Granite's rotation
        raise settings.unsupported("is a Granite model without rotary positions")
    config = _dense(settings, "granite")
    if settings.get("expert_count"):
        shared = settings.width("ffn_down_shexp")
        config |= _experts(settings) | {"model_type": "granitemoeshared" if shared else "granitemoe"}
        config |= {"shared_intermediate_size": shared or 0, SPLIT_PROJECTIONS: True}
    return config | {
        "attention_multiplier": settings.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale") or 1,
        "residual_multiplier": settings.get("residual_scale") or 1,
        "logits_scaling": settings.get("logit_scale") or 1,
    }


def _gemma3(settings: Settings) -> Config:
    defaults: Config = {"attention.layer_norm_rms_epsilon": 1e-6}
    # Ollama's files of the multimodal sizes leave out the scaling that all of those have.
    if settings.get("mm.tokens_per_image") and settings.count("context_length") >= _GEMMA_3_LONG_CONTEXT:
        defaults["rope.scaling.factor"] = 8.0
    settings.written = defaults | settings.written
    config = _dense(settings, "gemma3_text", theta=1e6)
    # No key holds the scale of the scores, and only the largest model has an unusual one.
    is_largest = len(settings.layers) == _GEMMA_3_27B_LAYERS
    scalar = config["hidden_size"] / config["num_attention_heads"] if is_largest else config["head_dim"]
    near = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)}
    return config | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": settings.get("attention.sliding_window") or None,
        "layer_types": _window_kinds(settings.pattern("attention.sliding_window_pattern", 6)),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": near},
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def _gemma4_ropes(settings: Settings) -> Config:
    """The converter states which frequencies turn as factors of 1, and which don't as huge ones."""
    if (factors := settings.factors("rope_freqs.weight")) is None:
        raise settings.unsupported("is a Gemma 4 without rope_freqs.weight")
    turning = factors.count(1)
    if not turning or any(factor < _STOPPED for factor in factors[turning:]):
        raise settings.unsupported("has unusual factors in rope_freqs.weight")
    share = min((turning + 0.5) / len(factors), 1.0)
    far = {"rope_type": "proportional", "partial_rotary_factor": share}
    return {
        "full_attention": far | {"rope_theta": settings.number("rope.freq_base", 1e6)},
        "sliding_attention": {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 1e4)},
    }


def _gemma4(settings: Settings) -> Config:
    config, slides = _sizes(settings, "gemma4_text"), settings.pattern("attention.sliding_window_pattern", 6)
    full = [layer for layer in settings.layers if not slides[layer]]
    full_sizes = {
        "head_dim": settings.count("attention.key_length"),
        "num_key_value_heads": settings.alike(_KV_HEADS, among=lambda layer: not slides[layer]),
    }
    last_width = settings.columns(f"blk.{settings.layers[-1]}.ffn_down.weight")
    config |= {
        "head_dim": settings.count("attention.key_length_swa"),
        "num_key_value_heads": settings.alike(_KV_HEADS, among=lambda layer: slides[layer]),
        "per_layer_config": {str(layer): full_sizes for layer in full},
        "layer_types": _window_kinds(slides),
        "sliding_window": settings.count("attention.sliding_window"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _gemma4_ropes(settings),
        "attention_k_eq_v": not any(settings.has(f"blk.{full[0]}.attn_{name}.weight") for name in ("v", "qkv")),
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": last_width != config["intermediate_size"],
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }
    if settings.layers_with("ffn_gate_inp.weight"):
        config |= _experts(settings) | {"enable_moe_block": True, "top_k_experts": settings.count("expert_used_count")}
    return config


def _lfm2(settings: Settings) -> Config:
    if settings.get("attention.sliding_window"):
        raise settings.unsupported("is an LFM2 with a sliding window")
    config = _dense(settings, "lfm2")
    return config | {
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["full_attention" if heads else "conv" for heads in settings.by_layer(_KV_HEADS)],
        "conv_L_cache": settings.count("shortconv.l_cache"),
        "conv_bias": bool(settings.layers_with("shortconv.conv.bias")),
    }


def _lfm2_moe(settings: Settings) -> Config:
    if settings.get("expert_gating_func", _SIGMOID_GATING) != _SIGMOID_GATING:
        raise settings.unsupported("is an LFM2 whose router has no sigmoid")
    return (_lfm2(settings) | _experts(settings)) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": settings.get("leading_dense_block_count", 0),
        "use_expert_bias": bool(settings.layers_with("exp_probs_b.bias")),
        "routed_scaling_factor": settings.get("expert_weights_scale") or 1,
    }


def _delta_net(settings: Settings, model_type: str) -> Config:
    value_heads, recurrent = settings.count("ssm.time_step_rank"), settings.layers_with("ssm_out.weight")
    return _dense(settings, model_type) | {
        "layer_types": ["linear_attention" if layer in recurrent else "full_attention" for layer in settings.layers],
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
    }


def _delta_net_mixture(settings: Settings) -> Config:
    """Ollama gives Qwen3-Next the architecture of Qwen3.5, so only their tensors tell them apart."""
    model_type = "qwen3_next" if settings.layers_with("ssm_ba.weight") else "qwen3_5_moe_text"
    return (_delta_net(settings, model_type) | _experts(settings)) | {
        "shared_expert_intermediate_size": settings.width("ffn_down_shexp"),
        SPLIT_PROJECTIONS: not settings.layers_with("ssm_in.weight"),  # the first files of Qwen3-Next were not split
    }


# By `general.architecture`. Only Ollama's converter writes `gptoss` and `qwen25vl`.
ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "phi3": _phi3,
    "qwen2": _plain("qwen2"),
    "qwen2vl": _plain("qwen2_vl_text"),
    "qwen25vl": _plain("qwen2_5_vl_text"),
    "qwen3": _plain("qwen3"),
    "qwen3vl": _plain("qwen3_vl_text"),
    "qwen3moe": _mixture("qwen3_moe"),
    "qwen3vlmoe": _mixture("qwen3_vl_moe_text"),
    "qwen3next": _delta_net_mixture,
    "qwen35": lambda settings: _delta_net(settings, "qwen3_5_text"),
    "qwen35moe": _delta_net_mixture,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite,
    "gptneox": _gpt_neox,
}


def _require_language_model(header: Header) -> None:
    file, kind = header.file, header.metadata.get("general.type", "model")
    if header.architecture == "clip" or kind == "mmproj":
        raise BadInputError(f"{file} is an image projector, not a language model.", "Give the model's main file.")
    if kind != "model":
        raise BadInputError(f"{file} is a GGUF {kind!s:.40}, not a model.", "Give a model's file.")
    if header.architecture not in ARCHITECTURES:
        raise BadInputError(
            f"{file} has the architecture {header.architecture!r:.60}, which the bundled engine does not read in GGUF.",
            f"{USE_ANOTHER_PROGRAM} Or give the original model.",
        )


def read_settings(header: Header, has_weights: bool) -> Settings:
    """Refuses a file that is not a model that our decoder runs."""
    _require_language_model(header)
    settings = Settings(header, has_weights)
    if settings.get("pooling_type") or not settings.flag("attention.causal", True):
        raise BadInputError(
            f"{header.file} is an embedding or rerank model, which the bundled engine does not read in GGUF.",
            "Give the original model.",
        )
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise settings.unsupported("has weights that are folded with a Hadamard rotation")
    return settings


def config_of(settings: Settings) -> Config:
    return ARCHITECTURES[settings.header.architecture](settings)
