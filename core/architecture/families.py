"""Each architecture that our decoder runs, read from its config. The defaults are those of transformers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llama_wizard.architecture.rotary import read_context, read_rope, rope_section
from llama_wizard.architecture.spec import Activation, ModelSpec, Rope, TensorNames
from llama_wizard.checkpoint.values import Values

MOST_LAYERS = 4096

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _activation(config: Values, key: str, default: str) -> Activation:
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise config.unimplemented(key)
    return _ACTIVATIONS[name]


def _sizes(config: Values, *, groups_heads: bool = True) -> dict[str, Any]:
    hidden, heads, layers = (config.count(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    kv_heads = config.count("num_key_value_heads", heads) if groups_heads else heads
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", "a divisor of num_attention_heads there")
    if layers > MOST_LAYERS:
        raise config.refuse("num_hidden_layers", f"at most {MOST_LAYERS} there")
    return {
        "vocab_size": config.count("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": config.count("intermediate_size"),
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": config.count("head_dim", hidden // heads) if groups_heads else hidden // heads,
        "context": read_context(config),
        "tied_head": config.flag("tie_word_embeddings", False),
    }


def _like_llama(config: Values, family: str, names: TensorNames, fraction: float | None = None) -> ModelSpec:
    sizes = _sizes(config)
    return ModelSpec(
        **sizes,
        family=family,
        names=names,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        activation=_activation(config, "hidden_act", "silu"),
        rope=read_rope(config, rope_section(config), sizes["head_dim"], config.number("rope_theta", 1e4), fraction),
    )


def _with_attention_bias(spec: ModelSpec, config: Values, default: bool = False) -> ModelSpec:
    has_bias = config.flag("attention_bias", default)
    return replace(spec, qkv_bias=has_bias, attention_output_bias=has_bias)


def _with_window(spec: ModelSpec, config: Values, slides: Callable[[int], bool] = lambda layer: True) -> ModelSpec:
    """`slides` picks the layers, unless the config lists them."""
    usual = ["sliding_attention" if slides(layer) else "full_attention" for layer in range(spec.layers)]
    kinds = config.get("layer_types", usual)
    if not isinstance(kinds, list) or len(kinds) != spec.layers:
        raise config.refuse("layer_types", "an entry for each layer there")
    if any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
        raise config.unimplemented("layer_types")
    windowed = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    if not windowed or config.get("sliding_window") is None:
        return spec
    return replace(spec, window=config.count("sliding_window"), windowed_layers=windowed)


def _llama(config: Values) -> ModelSpec:
    spec = _with_attention_bias(_like_llama(config, "Llama", TensorNames()), config)
    return replace(spec, mlp_bias=config.flag("mlp_bias", False))


def _mistral(config: Values) -> ModelSpec:
    config = config.over(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return _with_window(_like_llama(config, "Mistral", TensorNames()), config)


def _qwen(config: Values, family: str, names: TensorNames) -> ModelSpec:
    config = config.over(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    spec = _like_llama(config, family, names)
    if not config.flag("use_sliding_window", False):
        return spec
    first = 0 if config.get("max_window_layers") == 0 else config.count("max_window_layers", 28)
    return _with_window(spec, config, lambda layer: layer >= first)


def _qwen2(config: Values) -> ModelSpec:
    return replace(_qwen(config, "Qwen2", TensorNames()), qkv_bias=True)


def _qwen3(config: Values) -> ModelSpec:
    return _with_attention_bias(_qwen(config.over(head_dim=128), "Qwen3", TensorNames(head_norms=_HEAD_NORMS)), config)


def _phi3(config: Values) -> ModelSpec:
    config = config.over(rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096)
    names = TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return _with_window(_like_llama(config, "Phi3", names, config.number("partial_rotary_factor", 1)), config)


def _gemma3_text(config: Values) -> ModelSpec:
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
    sizes, ropes = _sizes(config), config.section("rope_parameters")
    full = config.section("rope_scaling").over(**ropes.section("full_attention").written)
    local_theta = config.number("rope_local_base_freq", 1e4)
    spec = ModelSpec(
        **sizes,
        family="Gemma3",
        names=TensorNames(
            mlp_norm="pre_feedforward_layernorm",
            result_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
            head_norms=_HEAD_NORMS,
            norms_from_zero=True,
        ),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        activation=_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=sizes["hidden_size"] ** 0.5,
        score_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        rope=read_rope(config, full, sizes["head_dim"], config.number("rope_theta", 1e6)),
        window_rope=read_rope(config, ropes.section("sliding_attention"), sizes["head_dim"], local_theta),
    )
    period = config.count("sliding_window_pattern", 6)
    return _with_window(_with_attention_bias(spec, config), config, lambda layer: (layer + 1) % period > 0)


def _gemma3(config: Values) -> ModelSpec:
    """The larger sizes come with a vision tower."""
    spec = _gemma3_text(config.section("text_config"))
    names = replace(
        spec.names,
        roots=("language_model.model.", "model.language_model."),
        heads=("lm_head", "language_model.lm_head"),
        unused=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
    )
    return replace(spec, names=names)


def _gpt_neox(config: Values) -> ModelSpec:
    sizes = _sizes(config, groups_heads=False)
    theta, fraction = config.number("rotary_emb_base", 1e4), config.number("rotary_pct", 0.25)
    spec = ModelSpec(
        **sizes,
        family="GPTNeoX",
        names=TensorNames(
            heads=("embed_out", "lm_head"),
            roots=("gpt_neox.", ""),
            embedding="embed_in",
            final_norm="final_layer_norm",
            attention="attention",
            qkv=("attention.query_key_value",),
            attention_output="attention.dense",
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
            qkv_by_head=True,
        ),
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        activation=_activation(config, "hidden_act", "gelu"),
        gated=False,
        parallel_residual=config.flag("use_parallel_residual", True),
        mlp_bias=True,
        needs_fp16_keys=True,
        rope=read_rope(config, rope_section(config), sizes["head_dim"], theta, fraction),
    )
    return _with_attention_bias(spec, config, default=True)


def _gptj(config: Values) -> ModelSpec:
    hidden = config.count("n_embd")
    usual_keys = config.over(
        hidden_size=hidden,
        intermediate_size=config.count("n_inner", 4 * hidden),
        num_hidden_layers=config.count("n_layer"),
        num_attention_heads=config.count("n_head"),
        max_position_embeddings=config.count("n_positions", 2048),
    )
    sizes, rotated = _sizes(usual_keys, groups_heads=False), config.count("rotary_dim", 64)
    if rotated % 2 or rotated > sizes["head_dim"]:
        raise config.refuse("rotary_dim", f"an even number up to {sizes['head_dim']} there")
    return ModelSpec(
        **sizes,
        family="GPTJ",
        names=TensorNames(
            roots=("transformer.", ""),
            embedding="wte",
            final_norm="ln_f",
            layer="h",
            attention="attn",
            attention_norm="ln_1",
            mlp_norm="ln_1",
            qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
            attention_output="attn.out_proj",
            up=("mlp.fc_in",),
            down="mlp.fc_out",
            adjacent_pairs=True,
        ),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        activation=_activation(config, "activation_function", "gelu_new"),
        gated=False,
        parallel_residual=True,
        mlp_bias=True,
        head_bias=True,
        rope=Rope(rotated, 1e4),
    )


FAMILIES: dict[str, Callable[[Values], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "gemma3_text": _gemma3_text,
    "gemma3": _gemma3,
    "gpt_neox": _gpt_neox,
    "gptj": _gptj,
}
