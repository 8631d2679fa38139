"""Launches the short convolution and the gated delta rule."""

import triton
from torch import Tensor

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.step import Step
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import recurrent as kernels
from llama_wizard.providers.reference.model.operations import Convolution, DeltaRule

_TOKENS, _CHANNELS = 8, 64  # of a convolution's tile
_STATE_COLUMNS = 32


def convolve(x: Tensor, convolution: Convolution, step: Step) -> Tensor:
    taps, channels = convolution.taps.shape
    padded_taps, result = triton.next_power_of_2(taps), x.new_empty(x.shape)
    launcher(kernels.convolve, step.shape.spans, ceil_div(channels, _CHANNELS))(
        x,
        convolution.taps.contiguous(),
        convolution.bias,
        convolution.history,
        step.spans,
        step.state_writes,
        result,
        channels,
        ACTIVATION=convolution.activation,
        TAPS=taps,
        PADDED_TAPS=padded_taps,
        TOKENS=max(_TOKENS, padded_taps),
        CHANNELS=_CHANNELS,
        num_stages=1,  # loading ahead would pass the barrier
    )
    return result


def delta_rule(qkv: Tensor, rates: Tensor, rule: DeltaRule, step: Step) -> Tensor:
    spec, result = rule.spec, qkv.new_empty(len(qkv), rule.spec.value_width)
    launcher(kernels.delta_rule, step.shape.spans, spec.value_heads, ceil_div(spec.value_dim, _STATE_COLUMNS))(
        qkv,
        rates,
        rule.decay_log,
        rule.decay_bias,
        rule.matrices,
        step.spans,
        step.state_writes,
        result,
        spec.key_dim**-0.5,
        KEY_HEADS=spec.key_heads,
        VALUE_HEADS=spec.value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        PADDED_VALUE_DIM=rule.matrices.shape[-1],
        KEYS=triton.next_power_of_2(spec.key_dim),
        VALUES=_STATE_COLUMNS,
    )
    return result
