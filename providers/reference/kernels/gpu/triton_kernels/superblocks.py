"""Decodes the formats with two levels of scales, which schemes.py describes, as torch_linear.pack lays them out."""

import triton
import triton.language as tl

from llama_wizard.schemes import IQ4_VALUES, SUPERBLOCK_SIZE

_SIZE = tl.constexpr(SUPERBLOCK_SIZE)
# Sixteen signed bytes, in two numbers.
_IQ4_FIRST_HALF, _IQ4_SECOND_HALF = (
    tl.constexpr(int.from_bytes(bytes(value % 256 for value in half), "little", signed=True))
    for half in (IQ4_VALUES[:8], IQ4_VALUES[8:])
)


@triton.jit
def _plane_tile(
    plane: tl.tensor, first: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """COLUMNS values from `first`, of the bit planes that start at `plane`. See bit_planes.py."""
    ROWS: tl.constexpr = plane.shape[0]
    BYTES: tl.constexpr = COLUMNS * WIDTH // 8
    at = first // (8 // WIDTH) + tl.arange(0, BYTES)[None, :]
    packed = tl.load(plane + at, at < columns // (8 // WIDTH), 0) if COLUMNS > _SIZE else tl.load(plane + at)
    shifts = (tl.arange(0, 8 // WIDTH) * WIDTH)[None, None, :, None]
    runs = (packed.to(tl.int32).reshape(ROWS, BYTES // 4, 1, 4) >> shifts) & ((1 << WIDTH) - 1)
    return runs.reshape(ROWS, COLUMNS)


@triton.jit
def _plane_values(plane: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    run = index // 4
    packed = tl.load(plane + run // (8 // WIDTH) * 4 + index % 4).to(tl.int32)
    return (packed >> (run % (8 // WIDTH) * WIDTH)) & ((1 << WIDTH) - 1)


@triton.jit
def _factors(planes: tl.tensor, index: tl.tensor, count: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Those at `index`, of the `count` that a row has."""
    if BITS == 6:
        values = _plane_values(planes, index, 4) | (_plane_values(planes + count // 2, index, 2) << 4)
    else:
        values = _plane_values(planes, index, BITS)
    return values.to(tl.float32)


@triton.jit
def superblock_weights(
    starts: tl.tensor,  # [ROWS, 1]: each row's codes
    scales: tl.tensor,
    offsets: tl.tensor,  # or None
    read_row: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """COLUMNS columns from `first`, scaled, in float32. Past a row's end they are finite, and meaningless."""
    BITS: tl.constexpr = (
        2 if FORMAT == "q2_k" else 3 if FORMAT == "q3_k" else 5 if FORMAT == "q5_k" else 6 if FORMAT == "q6_k" else 4
    )
    GROUP: tl.constexpr = 32 if BITS == 4 or BITS == 5 else 16
    FACTORS: tl.constexpr = _SIZE // GROUP * (1 if offsets is None else 2)
    FACTOR_BITS: tl.constexpr = 4 if BITS == 2 else 8 if BITS == 6 or FORMAT == "iq4_xs" else 6
    LOW: tl.constexpr = 4 if BITS >= 4 else 2
    ROWS: tl.constexpr = starts.shape[0]

    codes = _plane_tile(starts, first, columns, LOW, COLUMNS)
    if BITS > LOW:
        codes |= _plane_tile(starts + columns // 8 * LOW, first, columns, BITS - LOW, COLUMNS) << LOW
    if FORMAT == "iq4_xs":
        half = tl.where(codes < 8, _IQ4_FIRST_HALF, _IQ4_SECOND_HALF)
        codes = (half >> (codes % 8 * 8)).to(tl.int8)
    elif offsets is None:
        codes -= 1 << (BITS - 1)
    weights = codes.to(tl.float32).reshape(ROWS, COLUMNS // GROUP, GROUP)

    group = tl.minimum(first // GROUP + tl.arange(0, COLUMNS // GROUP)[None, :], columns // GROUP - 1)
    block, blocks = group // (_SIZE // GROUP), columns // _SIZE
    planes, index = starts + columns // 8 * BITS, block * FACTORS + group % (_SIZE // GROUP)
    place = read_row[:, None] * blocks + block
    factors = _factors(planes, index, blocks * FACTORS, FACTOR_BITS)
    if offsets is None:
        factors -= 1 << (FACTOR_BITS - 1)
    weights *= (factors * tl.load(scales + place).to(tl.float32))[:, :, None]
    if offsets is not None:
        factors = _factors(planes, index + FACTORS // 2, blocks * FACTORS, FACTOR_BITS)
        weights += (factors * tl.load(offsets + place).to(tl.float32))[:, :, None]
    return weights.reshape(ROWS, COLUMNS)
