"""Walks the decoder once, and tries each kernel that it would launch against plain torch, on the card itself."""

import torch
from torch import Tensor

from llama_wizard.architecture.feed_forward import Activation
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu import inputs, products, sampling, tiles
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred, InputFormat
from llama_wizard.providers.reference.kernels.gpu.mixer_trials import MixerTrials
from llama_wizard.providers.reference.kernels.gpu.ops import Kernels, Rows, mixture_of, product_of
from llama_wizard.providers.reference.kernels.gpu.product_trials import TRIAL_TOKENS, ProductTrials, in_torch
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.model.batch import Draw
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Collective, Linear, Norm

SAMPLING = "device-sampling"


class SelfCheck:
    """An `Ops` whose results are only noise of the right width."""

    def __init__(self, model: Model, card: Card, tuner: Tuner, findings: Findings, max_tokens: int) -> None:
        self._model, self._spec, self._card, self._findings = model, model.spec, card, findings
        self._max_tokens = max_tokens
        self._kernels = Kernels()
        self._seen: set[object] = set()
        self._products = ProductTrials(card, tuner, findings)
        self._noise = self._products.noise
        self._mixers = MixerTrials(model, card, findings, self._noise)

    def run(self) -> Kernels:
        decode(self, self._model, self._noise(self._spec.hidden_size))
        self._check_sampling()
        return self._kernels

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _computed(self, *each: Rows | None) -> Tensor:
        """Checks the kernels that compute these rows in float32, and returns the first."""
        for rows in each:
            if isinstance(rows, Deferred):
                self._check_rowwise(rows, "fp32")
        assert each[0] is not None
        return in_torch(each[0])

    def embed(self, table: str, factor: float) -> Rows:
        return self._noise(self._model.weights.tables[table].shape[1])

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        x = self._computed(x, residual)
        rows = inputs.deferred_norm(x.reshape(-1, len(norm.weight)), norm)
        return rows if residual is None and rows.width == x.shape[1] else self._computed(rows).view(x.shape)

    def activate(self, x: Rows, function: Activation, gated: bool) -> Rows:
        return Deferred(self._computed(x), function, gated=gated)

    def gate(self, x: Rows, gate: Rows, function: Activation) -> Rows:
        return self._computed(x, gate)

    def scale(self, x: Rows, factor: float, residual: Rows | None = None, cap: float = 0) -> Rows:
        return self._computed(x, residual)

    def join(self, left: Rows, right: Rows) -> Rows:
        return torch.cat([self._computed(left), self._computed(right)], dim=1)

    def columns(self, x: Rows, first: int, count: int) -> Rows:
        return self._noise(count)

    def select(self, x: Rows) -> Rows:
        return x

    def communicate(self, x: Rows, collective: Collective, residual: Rows | None = None) -> Rows:
        self._computed(x)
        return self._noise(collective.width)

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        if self._is_new(convolution.taps.shape, convolution.activation, convolution.bias is None):
            self._kernels.recurrent &= self._mixers.convolution(convolution)
        return self._computed(x)

    def delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule) -> Rows:
        if self._is_new(rule.spec):
            self._kernels.recurrent &= self._mixers.delta_rule(rule)
        return self._noise(rule.spec.value_width)

    def experts(self, x: Rows, scores: Rows, experts: Experts, residual: Rows | None = None) -> Rows:
        spec, has_residual = experts.spec, residual is not None
        # Enough tokens to give each expert those of a trial, and so one step size for each range that can occur.
        for tokens in (1, *(ceil_div(trial * spec.count, spec.active) for trial in TRIAL_TOKENS[1:])):
            tokens = min(tokens, self._max_tokens)
            if (key := mixture_of(experts, has_residual, tokens)) not in self._kernels.mixtures:
                self._kernels.mixtures[key] = self._products.experts_tile(experts, tokens, has_residual)
            if (tile := self._kernels.mixtures[key]) and isinstance(x, Deferred):
                self._check_rowwise(x, products.input_format(experts.up.scheme, tile))
        return self._computed(x, residual)

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        for first, trial in zip(tiles.TOKEN_RANGES, TRIAL_TOKENS, strict=True):
            if first > self._max_tokens:
                break
            product = product_of(layer, residual is not None, first)
            if product not in self._kernels.tiles:
                tokens = min(trial, self._max_tokens)
                self._kernels.tiles[product] = self._products.tile(layer, tokens, residual is not None)
            tile, rows = self._kernels.tiles[product], x if isinstance(x, Deferred) else Deferred(x)
            if tile is None or "column_order" in layer.arrays:
                self._check_rowwise(rows, "fp32", layer)
                rows = Deferred(in_torch(rows))
            if tile:
                self._check_rowwise(rows, products.input_format(layer.scheme, tile), layer)
        return self._noise(layer.rows)

    def _check_rowwise(self, rows: Deferred, format: InputFormat, layer: Linear | None = None) -> None:
        self._kernels.rowwise &= self._products.rowwise(rows, format, layer)

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        if attention.format == "fp32":  # the reference that accuracy is measured against
            self._kernels.attention = False
        elif self._is_new(attention.spec, attention.key_scales is None):
            self._kernels.attention &= self._mixers.attention(attention, in_torch(qkv).shape[1])
        return self._noise(attention.spec.query_width)

    def _check_sampling(self) -> None:
        draws = [Draw(0, 0, 1, 0, 0.5), Draw(0.7, 0, 0.9, 0, 0.3), Draw(1, 5, 1, 0.01, 0.8)]
        logits = 8 * self._noise(self._spec.vocab_size, len(draws))
        self._kernels.sampling = self._findings.agrees(
            SAMPLING,
            lambda: self._card.download(sampling.sample(logits, draws, self._card.upload)),
            sampling.sample_in_torch(self._card.download(logits), draws),
            tolerance=0,
        )
