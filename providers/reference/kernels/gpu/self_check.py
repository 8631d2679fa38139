"""Walks the decoder once, and tries each kernel that it would launch against plain torch, on the card itself."""

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.mixer_trials import MixerTrials
import functools
from dataclasses import replace

import torch
from torch import Tensor

from llama_wizard.architecture.feed_forward import Activation
from llama_wizard.providers.reference.kernels.gpu import experts as mixture
from llama_wizard.providers.reference.kernels.gpu import inputs, products, sampling, tiles
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred, InputFormat
from llama_wizard.providers.reference.kernels.gpu.ops import Kernels, Rows, mixture_of, product_of
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import ElementwiseOps
from llama_wizard.providers.reference.model.batch import Batch, Draw, Span
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Collective, Linear, Norm

ROWWISE, EXPERTS, SAMPLING = "triton-norm-activation", "triton-experts", "device-sampling"

_ROWS = 3
_TRIAL_TOKENS = (1, 3, 13, 47, 127, 1021)  # one for each of tiles.TOKEN_RANGES, and no multiple of a tile
_LARGEST_TRIAL = 2**25  # elements of a result
_TOLERANCE = 0.01
_EXPERTS_TOLERANCE = 0.03  # their inputs are rounded twice, and the reference's are not
# Two roundings of nearly the same value can differ by a whole step of the format.
_ROUNDING: dict[InputFormat, float] = {"e4m3": 0.13, "bf16": 0.01, "fp16": 0.002, "fp32": 0.001}


class SelfCheck:
    """An `Ops` whose results are only noise of the right width."""

    def __init__(self, model: Model, card: Card, tuner: Tuner, findings: Findings, max_tokens: int) -> None:
        self._model, self._spec, self._card, self._tuner, self._findings = model, model.spec, card, tuner, findings
        self._max_tokens = max_tokens
        self._kernels = Kernels()
        self._seen: set[object] = set()
        self._random = torch.Generator(card.device).manual_seed(0)
        self._reference = TorchBackend(card.device)
        self._plain = ElementwiseOps()
        self._mixers = MixerTrials(model, card, findings, self._noise)

    def run(self) -> Kernels:
        decode(self, self._model, self._noise(self._spec.hidden_size))
        self._check_sampling()
        return self._kernels

    def _noise(self, width: int, tokens: int = _ROWS) -> Tensor:
        return torch.randn(tokens, width, generator=self._random, device=self._card.device)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _in_torch(self, rows: Rows) -> Tensor:
        if isinstance(rows, Tensor):
            return rows
        if rows.norm:
            return self._plain.norm(rows.source, rows.norm)
        if rows.operation in ("copy", "rms", "layer"):
            return rows.source
        return self._plain.activate(rows.source, rows.operation, rows.gated)

    def _computed(self, *each: Rows | None) -> Tensor:
        """Checks the kernels that compute these rows in float32, and returns the first."""
        for rows in each:
            if isinstance(rows, Deferred):
                self._check_rowwise(rows, "fp32")
        assert each[0] is not None
        return self._in_torch(each[0])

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
        for tokens in (1, *(ceil_div(trial * spec.count, spec.active) for trial in _TRIAL_TOKENS[1:])):
            tokens = min(tokens, self._max_tokens)
            if (key := mixture_of(experts, has_residual, tokens)) not in self._kernels.mixtures:
                self._kernels.mixtures[key] = self._choose_experts_tile(experts, tokens, has_residual)
            if (tile := self._kernels.mixtures[key]) and isinstance(x, Deferred):
                self._check_rowwise(x, products.input_format(experts.up.scheme, tile))
        return self._computed(x, residual)

    def _choose_experts_tile(self, experts: Experts, tokens: int, has_residual: bool) -> Tile | None:
        """The fastest tile with which routing, both products and their sum are right."""
        spec, up, down = experts.spec, experts.up, experts.down
        x, scores = self._noise(up.columns, tokens), self._noise(spec.count, tokens)
        expected = self._reference.ops(self._model, Batch([])).experts(x, scores, experts)
        residual = self._noise(up.columns, tokens) * expected.std() if has_residual else None
        expected = expected if residual is None else expected + residual
        slots = x.new_zeros(tokens, dtype=torch.int32)
        launch = functools.partial(mixture.mix, Deferred(x), scores, experts, slots, residual=residual)
        name = f"{spec.active} of {spec.count} experts {up.scheme} {down.scheme} {spec.width}x{up.columns} for {tokens}"
        for tile in self._tuner.ranked(name, mixture.candidates(self._card.gpu, experts, tokens), launch):
            trial = functools.partial(launch, tile)
            if self._findings.agrees(f"{EXPERTS}, {up.scheme}", trial, expected, _EXPERTS_TOLERANCE):
                return tile
        return None

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        for first, trial in zip(tiles.TOKEN_RANGES, _TRIAL_TOKENS, strict=True):
            if first > self._max_tokens:
                break
            product = product_of(layer, residual is not None, first)
            if product not in self._kernels.tiles:
                tokens = max(first, min(trial, self._max_tokens, _LARGEST_TRIAL // layer.rows))
                self._kernels.tiles[product] = self._choose_tile(layer, tokens, residual is not None)
            tile, rows = self._kernels.tiles[product], x if isinstance(x, Deferred) else Deferred(x)
            if tile is None or "column_order" in layer.arrays:
                self._check_rowwise(rows, "fp32", layer)
                rows = Deferred(self._in_torch(rows))
            if tile:
                self._check_rowwise(rows, products.input_format(layer.scheme, tile), layer)
        return self._noise(layer.rows)

    def _check_rowwise(self, rows: Deferred, format: InputFormat, layer: Linear | None = None) -> None:
        limits = (bool(layer.input_scale), bool(layer.input_ceiling)) if layer else (False, False)
        if self._is_new(rows.operation, rows.width, format, *limits):
            self._kernels.rowwise &= self._findings.agrees(
                ROWWISE,
                lambda: inputs.prepare(rows, format, layer).dequantize(),
                inputs.prepare_in_torch(self._in_torch(rows), format, layer).dequantize(),
                _ROUNDING[format],
            )

    def _choose_tile(self, layer: Linear, tokens: int, has_residual: bool) -> Tile | None:
        """The fastest right tile of the best kernel that has one."""
        arrays = {name: array for name, array in layer.arrays.items() if name != "column_order"}
        layer = replace(layer, arrays=arrays, input_scale=None, input_ceiling=None)
        x = self._noise(layer.columns, tokens)
        # A large head's results would take gigabytes to compare whole, so only every few tokens are.
        compared = slice(None, None, ceil_div(tokens * layer.rows, _LARGEST_TRIAL) ** 2)
        for choices in tiles.candidates(self._card.gpu, layer.scheme, tokens):
            # The reference gets the same rounded inputs, so that little error needs to be allowed.
            prepared = inputs.prepare_in_torch(x, products.input_format(layer.scheme, choices[0]), layer)
            expected = self._reference.multiply(prepared.dequantize()[compared], layer)
            residual = self._noise(layer.rows, tokens) * expected.std() if has_residual else None
            expected = expected if residual is None else expected + residual[compared]
            launch = functools.partial(products.multiply, prepared, layer, residual=residual)
            name = f"{layer.scheme} {layer.rows}x{layer.columns} range {tiles.token_range(tokens)}"
            for tile in self._tuner.ranked(name, choices, launch):
                kernel = f"{products.kernel_of(layer.scheme, tile)}, {layer.scheme}"
                if self._findings.agrees(kernel, functools.partial(launch, tile), expected, _TOLERANCE, compared):
                    return tile
        return None

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        if attention.format == "fp32":  # the reference that accuracy is measured against
            self._kernels.attention = False
        elif self._is_new(attention.spec, attention.key_scales is None):
            self._kernels.attention &= self._mixers.attention(attention, self._in_torch(qkv).shape[1])
        return self._noise(attention.spec.query_width)

    def _check_sampling(self) -> None:
        draws = [Draw(0, 0, 1, 0, 0.5), Draw(0.7, 0, 0.9, 0, 0.3), Draw(1, 5, 1, 0.01, 0.8)]
        logits = 8 * self._noise(self._spec.vocab_size, len(draws))
        self._kernels.sampling = self._findings.agrees(
            SAMPLING,
            lambda: sampling.sample(logits, draws, self._card.upload).cpu(),
            sampling.sample(logits.cpu(), draws, Tensor.cpu),
            tolerance=0,
        )
