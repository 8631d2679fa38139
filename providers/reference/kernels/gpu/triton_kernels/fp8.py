"""FP8 by its bits. Triton has no e4m3 type below sm_89, and AMD's is another format."""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
E4M3_FACTOR = tl.constexpr(256.0)
FP16_MAX = tl.constexpr(65504.0)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """An fp16 of exactly 1 / E4M3_FACTOR of the value, subnormals included."""
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
    return (bits & -0x4080).to(tl.float16, bitcast=True)


@triton.jit
def decode_e5m2(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Saturates, and rounds to nearest even."""
    size = tl.minimum(tl.abs(values), E4M3_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2^14 a float32 steps by 2^-9, as the subnormal codes do.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
