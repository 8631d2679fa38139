"""A model's config.json, read into the data that drives the one decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Llama3Scaling:
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class Rope:
    dimensions: int
    theta: float
    factor: float = 1.0  # slows every frequency, or with `llama3` only the low ones
    llama3: Llama3Scaling | None = None


@dataclass(frozen=True)
class TensorNames:
    """Module names in a checkpoint. Those after `layer` are relative to it."""

    embedding: str
    final_norm: str
    heads: tuple[str, ...]  # spellings of the output head
    layer: str
    attention_norm: str
    mlp_norm: str
    qkv: tuple[str, ...]  # joined by rows
    attention_output: str
    up: tuple[str, ...]  # the gate first, if there is one
    down: str
    qkv_by_head: bool = False  # rows run q, k, v of head 0, then of head 1, and so on


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    names: TensorNames
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    activation: Activation
    gated: bool
    parallel_residual: bool
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: Rope
    needs_fp16_keys: bool = False  # its keys are large and alike, so bf16 or fp8 rounds their differences away

    def layer_matrices(self) -> list[tuple[int, int]]:
        """The (rows, columns) of qkv, the attention output, up and down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden_size),
            (self.hidden_size, self.heads * self.head_dim),
            (self.intermediate_size * (2 if self.gated else 1), self.hidden_size),
            (self.hidden_size, self.intermediate_size),
        ]


class _Config:
    """Typed access to a config. Its defaults are those of transformers, which defines the format."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    def refuse(self, key: str, expected: str) -> BadInputError:
        found = f"sets {key} to {self.values[key]!r}" if key in self.values else f"has no {key}"
        return BadInputError(f"The config.json of {self.source} {found}.", f"llama-wizard needs {expected}.")

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e18:
            raise self.refuse(key, "a positive number there")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise self.refuse(key, "a whole number there")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false there")
        return value

    def choice(self, key: str, default: str | None, choices: list[str]) -> str:
        value = self.values.get(key, default)
        if value not in choices:
            raise self.refuse(key, f"one of: {', '.join(choices)}")
        return str(value)

    def activation(self, default: str) -> Activation:
        return _ACTIVATIONS[self.choice("hidden_act", default, list(_ACTIVATIONS))]

    def rope(self, head_dim: int, theta: float, fraction: float | None = None) -> Rope:
        key = "rope_scaling" if self.values.get("rope_scaling") else "rope_parameters"
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "an object there")
        rope = _Config({"rope_type": values.get("type"), **values}, self.source)
        kind = rope.choice("rope_type", "default", ["default", "linear", "llama3"])
        share = rope.number("partial_rotary_factor", fraction or self.number("partial_rotary_factor", 1))
        dimensions = int(head_dim * share)
        if dimensions % 2 or not 0 < dimensions <= head_dim or (fraction is None and share != 1):
            raise BadInputError(
                f"The config.json of {self.source} rotates {dimensions} of a head's {head_dim} dimensions.",
                "That is not valid for its architecture. Check head_dim and partial_rotary_factor.",
            )
        llama3 = None
        if kind == "llama3":
            llama3 = Llama3Scaling(
                rope.number("low_freq_factor"),
                rope.number("high_freq_factor"),
                rope.count("original_max_position_embeddings"),
            )
        factor = 1.0 if kind == "default" else rope.number("factor")
        return Rope(dimensions, rope.number("rope_theta", theta), factor, llama3)

    def common_sizes(self) -> dict[str, Any]:
        return {
            "vocab_size": self.count("vocab_size"),
            "hidden_size": self.count("hidden_size"),
            "intermediate_size": self.count("intermediate_size"),
            "layers": self.count("num_hidden_layers"),
            "heads": self.count("num_attention_heads"),
            "context": self.count("max_position_embeddings", 2048),
            "tied_head": self.flag("tie_word_embeddings", False),
        }


def _llama(config: _Config) -> ModelSpec:
    sizes = config.common_sizes()
    head_dim = config.count("head_dim", sizes["hidden_size"] // sizes["heads"])
    kv_heads = config.count("num_key_value_heads", sizes["heads"])
    if sizes["heads"] % kv_heads:
        raise config.refuse("num_key_value_heads", "a divisor of num_attention_heads there")
    return ModelSpec(
        **sizes,
        names=TensorNames(
            embedding="model.embed_tokens",
            final_norm="model.norm",
            heads=("lm_head",),
            layer="model.layers",
            attention_norm="input_layernorm",
            mlp_norm="post_attention_layernorm",
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            attention_output="self_attn.o_proj",
            up=("mlp.gate_proj", "mlp.up_proj"),
            down="mlp.down_proj",
        ),
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm="rms",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("silu"),
        gated=True,
        parallel_residual=False,
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        rope=config.rope(head_dim, config.number("rope_theta", 10000)),
    )


def _gpt_neox(config: _Config) -> ModelSpec:
    sizes = config.common_sizes()
    head_dim = sizes["hidden_size"] // sizes["heads"]
    return ModelSpec(
        **sizes,
        names=TensorNames(
            embedding="gpt_neox.embed_in",
            final_norm="gpt_neox.final_layer_norm",
            heads=("embed_out", "lm_head"),
            layer="gpt_neox.layers",
            attention_norm="input_layernorm",
            mlp_norm="post_attention_layernorm",
            qkv=("attention.query_key_value",),
            attention_output="attention.dense",
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
            qkv_by_head=True,
        ),
        kv_heads=sizes["heads"],
        head_dim=head_dim,
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        activation=config.activation("gelu"),
        gated=False,
        parallel_residual=config.flag("use_parallel_residual", True),
        attention_bias=config.flag("attention_bias", True),
        mlp_bias=True,
        needs_fp16_keys=True,
        rope=config.rope(head_dim, config.number("rotary_emb_base", 10000), config.number("rotary_pct", 0.25)),
    )


_FAMILIES: dict[str, Callable[[_Config], ModelSpec]] = {"llama": _llama, "gpt_neox": _gpt_neox}


def read_spec(folder: Path, model: str) -> ModelSpec:
    """`model` is the name to use in errors."""
    config = _Config(read_model_json(folder / "config.json"), model)
    family = config.choice("model_type", None, list(_FAMILIES))
    if "quantization_config" in config.values or (folder / "hf_quant_config.json").exists():
        raise BadInputError(
            f"{model} is already quantized, and this version reads only 16-bit and 32-bit checkpoints.",
            "Use the original model: it is quantized as it loads.",
        )
    return _FAMILIES[family](config)
