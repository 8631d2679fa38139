"""The operations that the decoder is written in, and what each one is given. A back end implements `Ops`."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from llama_wizard.architecture.feed_forward import Activation, ExpertsSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec
from llama_wizard.providers.reference.model.weights import Array, Collective, Linear, Norm
from llama_wizard.schemes import CacheFormat

Rows = TypeVar("Rows")  # a back end's handle on one float32 row for each token


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One attention layer, with its part of the KV cache."""

    spec: AttentionSpec
    format: CacheFormat
    keys: Array  # [block, kv head, head_dim, token]
    values: Array  # [block, kv head, token, padded head_dim]
    cos: Array  # [position, rotated dimensions / 2]
    sin: Array
    epsilon: float = 1e-6
    query_norm: Array | None = None  # the weights of RMS norms over a head, before rotation
    key_norm: Array | None = None
    value_norm: Array | None = None
    key_scales: Array | None = None  # [kv head], only for an FP8 cache, which holds keys divided by these
    value_scales: Array | None = None
    query_scales: Array | None = None  # [position]
    sinks: Array | None = None  # [head]


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """A causal convolution of each channel alone."""

    taps: Array  # [tap, channel], with the newest token's last
    bias: Array | None = None
    activation: Activation = "identity"
    history: Array  # [slot, taps - 1, channel]: the latest inputs


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """Gated DeltaNet's recurrence. A head's state decays by exp(-exp(decay_log) * softplus(a + decay_bias))."""

    spec: DeltaNetSpec
    decay_log: Array  # [value head]
    decay_bias: Array
    matrices: Array  # [slot, value head, key_dim, padded value_dim]; a back end may order a head's entries as it likes


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A layer's experts. Each matrix of each one is padded to `footprint.EXPERT_ROW_MULTIPLE` rows."""

    spec: ExpertsSpec
    up: Linear  # the first expert's gate and up projection, then the second's, and so on
    down: Linear
    choice_bias: Array | None = None  # [expert]
    scales: Array | None = None


class Ops(Protocol[Rows]):
    """Wherever there is a `residual`, it is added to the result."""

    def embed(self, table: str, factor: float) -> Rows:
        """Each token's row of one of the model's `tables`, times `factor`."""

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def activate(self, x: Rows, function: Activation, gated: bool) -> Rows:
        """If it is gated, the function of each row's first half multiplies the second half."""

    def gate(self, x: Rows, gate: Rows, function: Activation) -> Rows:
        """x * function(gate). A gate of one column serves its whole row."""

    def scale(self, x: Rows, factor: float, residual: Rows | None = None, cap: float = 0) -> Rows:
        """x * factor, and then tanh(x / cap) * cap if there is a cap."""

    def join(self, left: Rows, right: Rows) -> Rows:
        """Each row of `left`, followed by that of `right`."""

    def columns(self, x: Rows, first: int, count: int) -> Rows: ...

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotates q and k, adds k and v to the cache, and attends causally."""

    def convolve(self, x: Rows, convolution: Convolution) -> Rows: ...

    def delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule) -> Rows:
        """A row of `rates` holds each head's write rate before its sigmoid, then each head's `a`."""

    def experts(self, x: Rows, scores: Rows, experts: Experts, residual: Rows | None = None) -> Rows:
        """Routes each row by the router's `scores`, and adds up its experts' weighted results."""

    def select(self, x: Rows) -> Rows:
        """Keeps the rows whose logits are wanted."""

    def communicate(self, x: Rows, collective: Collective, residual: Rows | None = None) -> Rows: ...
