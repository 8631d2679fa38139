"""A norm or a gated activation, fused with rounding its result for the product that follows."""

import triton
import triton.language as tl

from llama_wizard.providers.reference.kernels.gpu.triton_kernels.fp8 import E4M3_MAX, encode_e4m3

FP16_PEAK = tl.constexpr(16384.0)  # a row's largest value becomes this, so that fp16 never overflows


@triton.jit
def activate(x: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    if OPERATION == "silu":
        x = x * tl.sigmoid(x)
    elif OPERATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif OPERATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif OPERATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif OPERATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(OPERATION == "identity")
    return x


@triton.jit
def prepare(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    padded_width: tl.tensor,  # of a source row, or of each half of a gated one
    epsilon: tl.tensor,
    limit: tl.tensor,  # of "clamped_swiglu"
    static_scale: tl.tensor,  # or 0, for a scale from each row's peak
    ceiling: tl.tensor,  # on that peak
    OPERATION: tl.constexpr,  # "copy", "rms", "layer" or an activation
    GATED: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each row. The row's value is target * scale."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    inside = columns < width
    source += row * padded_width * (2 if GATED else 1)
    x = tl.load(source + columns, inside, 0.0)

    if OPERATION == "layer":
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    if OPERATION == "layer" or OPERATION == "rms":
        x *= tl.rsqrt(tl.sum(x * x) / width + epsilon) * tl.load(weight + columns, inside, 0.0)
        if bias is not None:
            x += tl.load(bias + columns, inside, 0.0)
    elif OPERATION == "clamped_swiglu":
        x, up = tl.minimum(x, limit), tl.load(source + padded_width + columns, inside, 0.0)
        x *= tl.sigmoid(1.702 * x) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    elif OPERATION != "copy":
        x = activate(x, OPERATION)
        if GATED:
            x *= tl.load(source + padded_width + columns, inside, 0.0)

    if FORMAT == "e4m3":
        peak = tl.minimum(tl.max(tl.abs(x)), ceiling)
        scale = tl.where(static_scale > 0, static_scale, tl.maximum(peak / E4M3_MAX, 1e-30))
        x = encode_e4m3(x / scale)
    elif FORMAT == "fp16":
        scale = tl.maximum(tl.max(tl.abs(x)) / FP16_PEAK, 1e-30)
        x /= scale
    else:
        scale = 1.0
    tl.store(target + row * width + columns, x, inside)
    tl.store(scales + row, scale)
