"""The settings that most architectures spell alike."""

from collections.abc import Callable
from dataclasses import replace

from llama_wizard.architecture.feed_forward import Activation, ExpertsSpec, MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rotary import read_context, read_rope, rope_section
from llama_wizard.architecture.spec import LayerSpec, ModelSpec
from llama_wizard.checkpoint.values import Values

MOST_LAYERS = 4096
MOST_EXPERTS = 65536
HEAD_NORMS = ("q_norm", "k_norm")
# A key of our own, for GGUF files: they keep apart some projections that transformers holds in one tensor.
SPLIT_PROJECTIONS = "split_projections"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def read_activation(config: Values, key: str = "hidden_act", default: str = "silu") -> Activation:
    if (name := config.text(key, default)) not in _ACTIVATIONS:
        raise config.unimplemented(key)
    return _ACTIVATIONS[name]


def count_or_zero(config: Values, key: str, default: int = 0) -> int:
    return 0 if config.get(key, default) == 0 else config.count(key, default)


def numbers_in(config: Values, key: str, default: list[int]) -> list[int]:
    numbers = config.get(key, default)
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise config.refuse(key, "a list of whole numbers there")
    return numbers


def layer_count(config: Values) -> int:
    if (count := config.count("num_hidden_layers")) > MOST_LAYERS:
        raise config.refuse("num_hidden_layers", f"at most {MOST_LAYERS} there")
    return count


def layer_kinds(config: Values, known: tuple[str, ...], usual: Callable[[int], str]) -> list[str]:
    """`layer_types`, or else what `usual` says of each layer."""
    count = layer_count(config)
    kinds = config.get("layer_types", [usual(layer) for layer in range(count)])
    if not isinstance(kinds, list) or len(kinds) != count:
        raise config.refuse("layer_types", "an entry for each layer there")
    if any(kind not in known for kind in kinds):
        raise config.unimplemented("layer_types")
    return kinds


def windows(config: Values, slides: Callable[[int], bool] = lambda layer: True) -> list[int | None]:
    """Each layer's sliding window, if it has one. `slides` picks the layers, unless the config lists them."""
    sliding, full = "sliding_attention", "full_attention"
    kinds = layer_kinds(config, (sliding, full), lambda layer: sliding if slides(layer) else full)
    if sliding not in kinds or config.get("sliding_window") is None:
        return [None] * len(kinds)
    return [config.count("sliding_window") if kind == sliding else None for kind in kinds]


def read_attention(config: Values, rotated_share: float | None = None) -> AttentionSpec:
    """Without a `rotated_share`, the architecture rotates whole heads."""
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", "a divisor of num_attention_heads there")
    head_dim = config.count("head_dim", hidden // heads)
    rope = read_rope(config, rope_section(config), head_dim, config.number("rope_theta", 1e4), rotated_share)
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope)


def with_attention_bias(attention: AttentionSpec, config: Values, default: bool = False) -> AttentionSpec:
    has_bias = config.flag("attention_bias", default)
    return replace(attention, qkv_bias=has_bias, output_bias=has_bias)


def read_mlp(config: Values) -> MlpSpec:
    return MlpSpec(width=config.count("intermediate_size"), activation=read_activation(config))


def read_experts(
    config: Values, width_key: str, count: int, active: int, active_key: str = "num_experts_per_tok"
) -> ExpertsSpec:
    """`count` and `active` are the defaults. transformers takes either name for the count in most families."""
    count = config.count("num_local_experts", config.count("num_experts", count))
    if count > MOST_EXPERTS:
        raise config.refuse("num_experts", f"at most {MOST_EXPERTS} there")
    if (active := config.count(active_key, active)) > count:
        raise config.refuse(active_key, f"at most the number of experts, {count}, there")
    return ExpertsSpec(count=count, active=active, width=config.count(width_key), activation=read_activation(config))


def read_model(config: Values, family: str, layers: list[LayerSpec]) -> ModelSpec:
    return ModelSpec(
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        context=read_context(config),
        layers=tuple(layers),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def like_llama(
    config: Values, family: str, attention: AttentionSpec, mlp: MlpSpec, windows: list[int | None] | None = None
) -> ModelSpec:
    """A model whose layers differ only in their sliding windows."""
    windows = windows or [None] * layer_count(config)
    layers = {window: LayerSpec(mixer=replace(attention, window=window), mlp=mlp) for window in set(windows)}
    return read_model(config, family, [layers[window] for window in windows])
