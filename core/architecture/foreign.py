"""What can be told, without transformers, of a model that only transformers runs."""

from dataclasses import replace
from functools import partial
from typing import Any

from llama_wizard.architecture.families.common import MOST_LAYERS
from llama_wizard.architecture.feed_forward import ExpertsSpec, MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values, is_positive

_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "LMHead", "Decoder", "ForConditionalGeneration")
_EXPERT_KINDS = ("E", "moe", "sparse")
_UNSTATED_CONTEXT = 2**20  # recurrent and ALiBi models have no limit of their own


def has_own_code(config: dict[str, Any]) -> bool:
    return isinstance(config.get("auto_map"), dict) and "AutoModelForCausalLM" in config["auto_map"]


def require_causal(config: Values) -> None:
    classes = config.get("architectures", [])
    is_other_task = isinstance(classes, list) and classes and not str(classes[0]).endswith(_GENERATING_CLASSES)
    if is_other_task and not has_own_code(config.written):
        raise config.refuse("architectures", "a causal language model")
    if config.get("is_encoder_decoder"):
        raise config.refuse("is_encoder_decoder", "a causal language model")


def _size(config: Values, *keys: str, default: int) -> int:
    """The first of the spellings that the config has."""
    return next((int(config.get(key)) for key in keys if is_positive(config.get(key))), 0) or default


def _with_experts(dense: LayerSpec, config: Values, hidden: int, inner: int) -> LayerSpec:
    """The layer as it is where the model has experts."""
    size = partial(_size, config)
    count = size("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", default=1)
    if count == 1:
        return dense
    width = size("moe_intermediate_size", "expert_intermediate_size", default=inner)
    shared_keys = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
    shared = size(*shared_keys, default=width * size("n_shared_experts", "num_shared_experts", default=0))
    # Nemotron's experts have no gate, and may work on narrowed rows. They count as gated ones of the same size.
    matrices = 2 if config.get("mlp_hidden_act") == "relu2" else 3
    width = max(width * matrices * size("moe_latent_size", default=hidden) // (3 * hidden), 1)
    experts = ExpertsSpec(count=count, active=min(size("num_experts_per_tok", default=2), count), width=width)
    return replace(dense, experts=experts, mlp=MlpSpec(width=shared, gated=matrices == 3) if shared else None)


def _expert_layers(config: Values, layers: int) -> list[bool]:
    """Whether each layer has the experts, if the model has any."""
    for key in ("hybrid_override_pattern", "layers_block_type", "mlp_layer_types"):
        kinds = config.get(key)
        if isinstance(kinds, list | str) and any(marks := [kind in _EXPERT_KINDS for kind in kinds[:MOST_LAYERS]]):
            return marks
    first = _size(config, "first_k_dense_replace", "num_dense_layers", default=0)
    period = _size(config, "decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step", default=1)
    return [layer >= first and (layer + 1) % period == 0 for layer in range(layers)]


def guess_spec(config: Values, reason: str) -> ModelSpec:
    """Sizes by the spellings that most configs use. `reason` is why our decoder can't run the model."""
    config = config.section("text_config").over(**config.written)
    size = partial(_size, config)
    hidden = size("hidden_size", "n_embd", "n_embed", "d_model", default=1)
    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", default=1)
    head_dim = size("head_dim", default=max(hidden // heads, 1))
    inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    dense = LayerSpec(
        mixer=AttentionSpec(
            heads=heads,
            kv_heads=size("num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads),
            head_dim=head_dim,
            rope=Rope(head_dim, 1e4),
        ),
        mlp=MlpSpec(width=inner, gated=inner != 4 * hidden, up=("up",)),
    )
    layers = min(size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1), MOST_LAYERS)
    sparse = _with_experts(dense, config, hidden, inner)
    return ModelSpec(
        family=config.text("model_type"),
        vocab_size=size("vocab_size", default=1),
        hidden_size=hidden,
        context=size("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", default=_UNSTATED_CONTEXT),
        layers=tuple(sparse if has_experts else dense for has_experts in _expert_layers(config, layers)),
        norm_epsilon=1e-5,
        fallback=reason,
    )
