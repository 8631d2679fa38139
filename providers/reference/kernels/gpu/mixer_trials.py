"""Tries attention and the recurrent layers against plain torch, on a little state of their own."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu import attention as paged
from llama_wizard.providers.reference.kernels.gpu import recurrent
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step, encode
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Span, StateWrite
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule

ATTENTION, CONVOLUTION, DELTA_RULE = "triton-attention", "triton-convolution", "triton-delta-rule"

Noise = Callable[[int, int], Tensor]  # of a width, for a number of tokens

_ENTRIES = 4  # blocks or slots
# In both batches, the first sequence ends in tiles that are long enough to be split, and the second has none.
_PREFILL = Batch([Span([0] * 67, 0, [3, 0, 1], 1), Span([0] * 2, 0, [2], 1)])
_DECODE = Batch([Span([0], 67, [3, 0, 1], 1), Span([0] * 3, 2, [2], 1)])
# The second batch reads what the first saved, both partway through a span and over the slot that the span began from.
_RECURRENT = [
    Batch([Span([0] * 10, 0, [0], 1, state_slot=1, state_writes=(StateWrite(2, 1), StateWrite(10, 3)))]),
    Batch([Span([0], 0, [0], 1, state_slot=slot, state_writes=(StateWrite(1, slot or 0),)) for slot in (3, None, 1)]),
]
_RECURRENT_TOLERANCE = 0.001


class MixerTrials:
    """Each method says whether its kernel agreed."""

    def __init__(self, model: Model, card: Card, findings: Findings, noise: Noise) -> None:
        self._model, self._card, self._findings, self._noise = model, card, findings, noise

    def _plain(self, batch: Batch) -> TorchOps:
        return TorchBackend(self._card.device).ops(self._model, batch)

    def _step(self, batch: Batch, shape: Shape) -> Step:
        return Step(self._card.upload(encode(batch, shape)), shape)

    def _with_own_cache(self, attention: Attention) -> Attention:
        positions = torch.arange(_DECODE.spans[0].end, device=self._card.device)
        known = positions % len(attention.cos)
        return replace(
            attention,
            spec=replace(attention.spec, window=attention.spec.window and min(attention.spec.window, 20)),
            keys=attention.keys.new_zeros(_ENTRIES, *attention.keys.shape[1:]),
            values=attention.values.new_zeros(_ENTRIES, *attention.values.shape[1:]),
            cos=attention.cos[known],
            sin=attention.sin[known],
            # The model's own are 1 at early positions, which would prove nothing.
            query_scales=None if attention.query_scales is None else 1 + positions / len(positions),
        )

    def attention(self, attention: Attention, width: int) -> bool:
        """A prefill, then a decoding step that reads it."""
        spec, gpu, format = attention.spec, self._card.gpu, attention.format
        ours, theirs = self._with_own_cache(attention), self._with_own_cache(attention)
        kernel, tolerance, passed = f"{ATTENTION}, {format} cache", 0.13 if format == "e4m3" else 0.05, True
        for batch in (_PREFILL, _DECODE):
            if spec.kv_source is not None:  # do the earlier layer's part, which fills the cache
                qkv = self._noise(spec.value_column + spec.kv_width, len(batch.tokens))
                for each in (ours, theirs):
                    self._plain(batch).attend(qkv, replace(each, spec=replace(each.spec, kv_source=None)))
            tile_tokens = paged.tile_tokens(self._model.spec.attentions, gpu, for_prefill=batch is _PREFILL)
            shape = Shape.of(batch, tile_tokens)
            step = self._step(batch, replace(shape, spare=shape.tiles))
            qkv = self._noise(width, len(batch.tokens))
            launch = functools.partial(paged.attend, qkv, ours, step, gpu)
            passed &= self._findings.agrees(kernel, launch, self._plain(batch).attend(qkv, theirs), tolerance)
        return passed

    def _slots_like(self, slots: Tensor) -> Tensor:
        return self._noise(slots[0].numel(), _ENTRIES).view(_ENTRIES, *slots.shape[1:])

    def convolution(self, convolution: Convolution) -> bool:
        history, passed = self._slots_like(convolution.history), True
        ours, theirs = (replace(convolution, history=history.clone()) for _ in range(2))
        for batch in _RECURRENT:
            x = self._noise(convolution.taps.shape[1], len(batch.tokens))
            step = self._step(batch, Shape.of(batch, 1, is_recurrent=True))
            launch, expected = (
                functools.partial(recurrent.convolve, x, ours, step),
                self._plain(batch).convolve(x, theirs),
            )
            passed &= self._findings.agrees(CONVOLUTION, launch, expected, _RECURRENT_TOLERANCE)
        return passed

    def delta_rule(self, rule: DeltaRule) -> bool:
        matrices, passed = self._slots_like(rule.matrices), True
        ours, theirs = (replace(rule, matrices=matrices.clone()) for _ in range(2))
        for batch in _RECURRENT:
            qkv = self._noise(rule.spec.channels, len(batch.tokens))
            rates = self._noise(2 * rule.spec.value_heads, len(batch.tokens))
            step = self._step(batch, Shape.of(batch, 1, is_recurrent=True))
            launch = functools.partial(recurrent.delta_rule, qkv, rates, ours, step)
            expected = self._plain(batch).delta_rule(qkv, rates, theirs)
            passed &= self._findings.agrees(DELTA_RULE, launch, expected, _RECURRENT_TOLERANCE)
        return passed
