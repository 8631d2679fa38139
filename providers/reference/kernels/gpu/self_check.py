"""Walks the decoder once, and tries each kernel that it would launch against plain torch, on the card itself."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from llama_wizard.architecture.feed_forward import Activation
from llama_wizard.providers.reference.kernels.gpu import attention as paged
from llama_wizard.providers.reference.kernels.gpu import inputs, products, sampling, step, tiles
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred, InputFormat
from llama_wizard.providers.reference.kernels.gpu.ops import Kernels, Rows, product_of
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import ElementwiseOps
from llama_wizard.providers.reference.model.batch import Batch, Draw, Span
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Collective, Linear, Norm

ROWWISE, ATTENTION, SAMPLING = "triton-norm-activation", "triton-attention", "device-sampling"

_ROWS = 3
_TRIAL_TOKENS = (1, 3, 13, 47, 127, 1021)  # one for each of tiles.TOKEN_RANGES, and no multiple of a tile
_LARGEST_TRIAL = 2**25  # elements of a result
_TOLERANCE = 0.01
_ATTENTION_TOLERANCE = 0.05
# Two roundings of nearly the same value can differ by a whole step of the format.
_ROUNDING: dict[InputFormat, float] = {"e4m3": 0.13, "bf16": 0.01, "fp16": 0.002, "fp32": 0.001}
_ATTENTION_BLOCKS = 4
_PREFILL = [Span([0] * 37, 0, [3, 0], 1), Span([0] * 2, 0, [2], 1)]
_DECODE = [Span([0], 37, [3, 0], 1), Span([0] * 3, 2, [2], 1)]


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
        if (x := self._computed(x)).shape[1] != len(norm.weight):
            return x
        rows = inputs.deferred_norm(x, norm)
        return rows if residual is None else self._computed(rows)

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
        self._kernels.unwritten.add("recurrent layers")
        return self._computed(x)

    def delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule) -> Rows:
        self._kernels.unwritten.add("recurrent layers")
        return self._noise(rule.spec.value_width)

    def experts(self, x: Rows, scores: Rows, experts: Experts, residual: Rows | None = None) -> Rows:
        self._kernels.unwritten.add("experts")
        return self._computed(x, residual)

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
        for choices in tiles.candidates(self._card.gpu, layer.scheme, tokens):
            # The reference gets the same rounded inputs, so that little error needs to be allowed.
            prepared = inputs.prepare_in_torch(x, products.input_format(layer.scheme, choices[0]), layer)
            expected = self._reference.multiply(prepared.dequantize(), layer)
            residual = self._noise(layer.rows, tokens) * expected.std() if has_residual else None
            expected = expected if residual is None else expected + residual
            launch = functools.partial(products.multiply, prepared, layer, residual=residual)
            name = f"{layer.scheme} {layer.rows}x{layer.columns} range {tiles.token_range(tokens)}"
            for tile in self._tuner.ranked(name, choices, launch):
                kernel = f"{products.kernel_of(layer.scheme, tile)}, {layer.scheme}"
                if self._findings.agrees(kernel, functools.partial(launch, tile), expected, _TOLERANCE):
                    return tile
        return None

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        if not paged.has_kernel(attention.spec):
            self._kernels.unwritten.add("attention")
        elif attention.format == "fp32":  # the reference that accuracy is measured against
            self._kernels.attention = False
        elif self._is_new(attention.spec, attention.key_scales is None):
            self._check_attention(self._in_torch(qkv).shape[1], attention)
        return self._noise(attention.spec.query_width)

    def _check_attention(self, width: int, attention: Attention) -> None:
        """In small caches of its own: a prefill, then a decoding step that reads it."""

        def with_own_cache() -> Attention:
            keys, values = (
                each.new_zeros(_ATTENTION_BLOCKS, *each.shape[1:]) for each in (attention.keys, attention.values)
            )
            return replace(
                attention,
                spec=spec,
                keys=keys,
                values=values,
                cos=attention.cos[positions],
                sin=attention.sin[positions],
            )

        card, format = self._card, attention.format
        positions = torch.arange(_DECODE[0].start + 1, device=card.device) % len(attention.cos)
        spec = replace(attention.spec, window=attention.spec.window and min(attention.spec.window, 20))
        ours, theirs = with_own_cache(), with_own_cache()
        kernel, tolerance = f"{ATTENTION}, {format} cache", max(_ROUNDING[format], _ATTENTION_TOLERANCE)
        for spans in (_PREFILL, _DECODE):
            batch = Batch(spans)
            tile_tokens = paged.tile_tokens(self._spec.attentions, card.gpu, for_prefill=spans is _PREFILL)
            shape = step.Shape.of(batch, tile_tokens)
            on_card = step.Step(card.upload(step.encode(batch, shape)), shape)
            qkv = self._noise(width, len(batch.tokens))
            expected = self._reference.ops(self._model, batch).attend(qkv, theirs)
            for splits in (1, 2):
                launch = functools.partial(paged.attend, qkv, ours, on_card, card.gpu, splits)
                self._kernels.attention &= self._findings.agrees(kernel, launch, expected, tolerance)

    def _check_sampling(self) -> None:
        draws = [Draw(0, 0, 1, 0, 0.5), Draw(0.7, 0, 0.9, 0, 0.3), Draw(1, 5, 1, 0.01, 0.8)]
        logits = 8 * self._noise(self._spec.vocab_size, len(draws))
        self._kernels.sampling = self._findings.agrees(
            SAMPLING,
            lambda: sampling.sample(logits, draws, self._card.upload).cpu(),
            sampling.sample(logits.cpu(), draws, Tensor.cpu),
            tolerance=0,
        )
