"""The part of a layer that mixes tokens: attention, or a recurrent layer. Names are relative to the layer."""

from dataclasses import dataclass

from llama_wizard.architecture.parts import MatrixPart, Module, NormPart, Part, RowOrder, VectorPart, regrouped, single
from llama_wizard.architecture.rope import Rope


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies queries by 1 + rate * log(1 + position // period), as Ministral 3 does."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention with grouped queries. Its first product gives the gate if any, then q, k and v."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    score_scale: float | None = None  # by default, one over the root of head_dim
    window: int | None = None  # how many tokens each one sees, itself included
    query_growth: QueryGrowth | None = None
    has_sinks: bool = False  # a learned score for each head, which takes part in the softmax and has no value
    has_gate: bool = False  # the query projection also gives a sigmoid gate on the result
    norms_values: bool = False  # with an RMS norm that has no weight
    values_from_keys: bool = False  # one projection serves as both
    kv_source: int | None = None  # an earlier layer, whose keys and values it reads in place of making its own
    qkv_bias: bool = False
    output_bias: bool = False

    module: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or the one module that holds all three
    output: str = "o_proj"
    head_norms: tuple[str, ...] = ()  # RMS norms over each head of the queries and of the keys
    qkv_by_head: bool = False  # the rows run q, k, v of head 0, then of head 1, and so on
    adjacent_pairs: bool = False  # the rotary embedding turns neighbours, where ours turns the two halves

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def scale(self) -> float:
        return self.score_scale or self.head_dim**-0.5

    @property
    def value_column(self) -> int:
        """Where the values start in a row of q, k and v."""
        return self.query_width + (0 if self.values_from_keys else self.kv_width)

    def _as_halves(self, heads: int) -> RowOrder | None:
        if not self.adjacent_pairs:
            return None
        size, turned = self.head_dim, self.rope.dimensions
        return tuple(
            rows
            for at in range(0, heads * size, size)
            for rows in (range(at, at + turned, 2), range(at + 1, at + turned, 2), range(at + turned, at + size))
        )

    def _projections(self) -> tuple[Module, ...]:
        names = [f"{self.module}.{name}" for name in self.qkv]
        if len(names) == 1:
            order = regrouped(self.heads, [self.head_dim] * 3) if self.qkv_by_head else None
            return (Module(names[0], self.query_width + 2 * self.kv_width, order),)
        if self.has_gate:  # stored as each head's query, then its gate
            order = regrouped(self.heads, [self.head_dim] * 2)
            queries = Module(names[0], 2 * self.query_width, order[self.heads :] + order[: self.heads])
        else:
            queries = Module(names[0], self.query_width, self._as_halves(self.heads))
        if self.kv_source is not None:
            return (queries,)
        keys = Module(names[1], self.kv_width, self._as_halves(self.kv_heads))
        return (
            (queries, keys) if self.values_from_keys else (queries, keys, Module(names[2], self.kv_width, role="value"))
        )

    def parts(self, hidden: int) -> list[Part]:
        parts: list[Part] = [
            MatrixPart("qkv", self._projections(), hidden, self.qkv_bias),
            single("output", f"{self.module}.{self.output}", hidden, self.query_width, self.output_bias),
        ]
        roles = ("query_norm", "key_norm") if self.kv_source is None else ("query_norm",)
        for role, name in zip(roles, self.head_norms, strict=False):
            parts.append(NormPart(role, f"{self.module}.{name}.weight", self.head_dim))
        if self.has_sinks:
            parts.append(VectorPart("sinks", f"{self.module}.sinks", (self.heads,)))
        return parts


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Gated DeltaNet: a short causal convolution, then a matrix of state for each head, updated by the delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's length
    module: str = "linear_attn"
    # Qwen3-Next fuses the projections of each product, with the rows of each key head together.
    fuses_inputs: bool = False
    fuses_rates: bool = False

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution, which takes q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    def parts(self, hidden: int) -> list[Part]:
        """The first product gives q, k, v and the output's gate. The second gives each head's write rate and decay."""
        name, heads = self.module, self.value_heads
        group = heads // self.key_heads
        inputs: tuple[Module, ...]
        rates: tuple[Module, ...]
        if self.fuses_inputs:
            order = regrouped(self.key_heads, [self.key_dim] * 2 + [group * self.value_dim] * 2)
            inputs = (Module(f"{name}.in_proj_qkvz", self.channels + self.value_width, order),)
        else:
            inputs = (Module(f"{name}.in_proj_qkv", self.channels), Module(f"{name}.in_proj_z", self.value_width))
        if self.fuses_rates:
            rates = (Module(f"{name}.in_proj_ba", 2 * heads, regrouped(self.key_heads, [group] * 2)),)
        else:
            rates = (Module(f"{name}.in_proj_b", heads), Module(f"{name}.in_proj_a", heads))
        return [
            MatrixPart("mixer_in", inputs, hidden),
            MatrixPart("rates", rates, hidden, is_sensitive=True),
            single("output", f"{name}.out_proj", hidden, self.value_width),
            VectorPart("taps", f"{name}.conv1d.weight", (self.channels, 1, self.taps)),
            VectorPart("decay_log", f"{name}.A_log", (heads,)),
            VectorPart("decay_bias", f"{name}.dt_bias", (heads,)),
            NormPart("state_norm", f"{name}.norm.weight", self.value_dim, from_zero=False),
        ]


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """LFM2's mixer: a short causal convolution between two multiplicative gates."""

    channels: int
    taps: int
    has_bias: bool = False
    module: str = "conv"

    def parts(self, hidden: int) -> list[Part]:
        """The first product gives the input's gate, the output's gate and the input."""
        parts: list[Part] = [
            single("mixer_in", f"{self.module}.in_proj", 3 * self.channels, hidden, self.has_bias),
            single("output", f"{self.module}.out_proj", hidden, self.channels, self.has_bias),
            VectorPart("taps", f"{self.module}.conv.weight", (self.channels, 1, self.taps)),
        ]
        if self.has_bias:
            parts.append(VectorPart("taps_bias", f"{self.module}.conv.bias", (self.channels,)))
        return parts


Mixer = AttentionSpec | DeltaNetSpec | ShortConvSpec
