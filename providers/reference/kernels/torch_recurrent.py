"""The recurrent layers in plain torch, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.operations import Convolution, DeltaRule


def _state_before(span: Span, slots: Tensor) -> Tensor:
    return torch.zeros_like(slots[0]) if span.state_slot is None else slots[span.state_slot].clone()


def convolve(x: Tensor, convolution: Convolution, batch: Batch) -> Tensor:
    """Up to the activation."""
    taps, results = len(convolution.taps), []
    for span, rows in zip(batch.spans, x.split([len(span.tokens) for span in batch.spans]), strict=True):
        inputs = torch.cat([_state_before(span, convolution.history), rows])
        results.append((inputs.unfold(0, taps, 1) * convolution.taps.t()).sum(2))
        for after, slot in span.state_writes:
            convolution.history[slot] = inputs[after : after + taps - 1]
    result = torch.cat(results)
    if convolution.bias is not None:
        result += convolution.bias
    return result


def delta_rule(qkv: Tensor, rates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
    spec = rule.spec

    def unit_heads(rows: Tensor) -> Tensor:
        heads: Tensor = rows.unflatten(1, (spec.key_heads, -1)).repeat_interleave(
            spec.value_heads // spec.key_heads, dim=1
        )
        return heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + 1e-6)

    key_width = spec.key_heads * spec.key_dim
    queries = unit_heads(qkv[:, :key_width]) * spec.key_dim**-0.5
    keys = unit_heads(qkv[:, key_width : 2 * key_width])
    values = qkv[:, 2 * key_width :].unflatten(1, (spec.value_heads, -1))
    write_rates = rates[:, : spec.value_heads].sigmoid()
    decays = torch.exp(-rule.decay_log.exp() * functional.softplus(rates[:, spec.value_heads :] + rule.decay_bias))

    slots, results = rule.matrices[..., : spec.value_dim], []
    for span, first in zip(batch.spans, batch.starts, strict=False):
        state, writes = _state_before(span, slots), dict(span.state_writes)
        for row in range(first, first + len(span.tokens)):
            state = state * decays[row, :, None, None]
            change = (values[row, :, None] - keys[row, :, None] @ state) * write_rates[row, :, None, None]
            state = state + keys[row, :, :, None] * change
            results.append((queries[row, :, None] @ state).flatten())
            if (after := row + 1 - first) in writes:
                slots[writes[after]] = state
    return torch.stack(results)
