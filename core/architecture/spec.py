"""An architecture as data: all that the one decoder and its loader need to know."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Llama3Scaling:
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    """Frequencies between these two indices pass from unchanged to slowed."""

    first: float
    last: float


@dataclass(frozen=True)
class LongScaling:
    """A factor for each frequency: `short` for lengths within the original context, else `long`."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int


@dataclass(frozen=True)
class Rope:
    dimensions: int
    theta: float
    factor: float = 1.0  # slows every frequency, or those that `scaling` picks
    scaling: Llama3Scaling | YarnScaling | LongScaling | None = None
    magnitude: float = 1.0  # of the cosines and sines


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Module names in a checkpoint. The defaults are Llama's."""

    heads: tuple[str, ...] = ("lm_head",)  # spellings of the output head
    unused: tuple[str, ...] = ()  # prefixes of the parts that text never passes through
    roots: tuple[str, ...] = ("model.", "")  # spellings of the prefix of the next three
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    layer: str = "layers"
    # The rest are relative to a layer.
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    result_norms: tuple[str, ...] = ()  # of the attention's result and the MLP's
    head_norms: tuple[str, ...] = ()  # of queries and keys
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # joined by rows
    attention_output: str = "self_attn.o_proj"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # the gate first, if there is one
    down: str = "mlp.down_proj"
    qkv_by_head: bool = False  # rows run q, k, v of head 0, then of head 1, and so on
    adjacent_pairs: bool = False  # the rotary embedding turns neighbours, not the two halves
    norms_from_zero: bool = False  # a norm's weight is stored less one


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str  # how transformers' class names begin
    names: TensorNames
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    rope: Rope
    norm_epsilon: float
    norm: Literal["rms", "layer"] = "rms"
    activation: Activation = "silu"
    gated: bool = True
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    tied_head: bool = False
    embedding_scale: float = 1.0
    score_scale: float | None = None  # by default, one over the root of head_dim
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None  # in place of `rope`, in those layers
    needs_fp16_keys: bool = False  # its keys are large and alike, so bf16 or fp8 rounds their differences away
    fallback: str | None = None  # why transformers must run it. The sizes are then guesses, and the rest is unused.

    def layer_matrices(self) -> list[tuple[int, int]]:
        """The (rows, columns) of qkv, the attention output, up and down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden_size),
            (self.hidden_size, self.heads * self.head_dim),
            (self.intermediate_size * (2 if self.gated else 1), self.hidden_size),
            (self.hidden_size, self.intermediate_size),
        ]

    @property
    def short_context(self) -> int:
        """Past this length, every position is rotated differently."""
        scaling = self.rope.scaling
        return min(scaling.original_context, self.context) if isinstance(scaling, LongScaling) else self.context
