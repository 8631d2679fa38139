"""What can be told, without transformers, of a model that only transformers runs."""

from typing import Any

from llama_wizard.architecture.families.common import MOST_LAYERS
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values, is_positive

_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "LMHead", "Decoder", "ForConditionalGeneration")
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


def guess_spec(config: Values, reason: str) -> ModelSpec:
    config = config.section("text_config").over(**config.written)

    def size(*keys: str, default: int) -> int:
        return next((int(config.get(key)) for key in keys if is_positive(config.get(key))), 0) or default

    hidden = size("hidden_size", "n_embd", "n_embed", "d_model", default=1)
    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", default=1)
    head_dim = size("head_dim", default=max(hidden // heads, 1))
    inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=heads,
            kv_heads=size("num_key_value_heads", "num_kv_heads", default=1 if config.get("multi_query") else heads),
            head_dim=head_dim,
            rope=Rope(head_dim, 1e4),
        ),
        mlp=MlpSpec(width=inner, gated=inner != 4 * hidden, up=("up",)),
    )
    layers = min(size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1), MOST_LAYERS)
    return ModelSpec(
        family=config.text("model_type"),
        vocab_size=size("vocab_size", default=1),
        hidden_size=hidden,
        context=size("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", default=_UNSTATED_CONTEXT),
        layers=(layer,) * layers,
        norm_epsilon=1e-5,
        fallback=reason,
    )
