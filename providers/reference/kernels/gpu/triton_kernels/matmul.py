"""One matrix product for every format: weight-only, or on FP8 tensor cores when the inputs are FP8 too."""

import triton
import triton.language as tl

from llama_wizard.providers.reference.kernels.gpu.triton_kernels.fp8 import E4M3_FACTOR, decode_e4m3, decode_e5m2


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, 0.0)


@triton.jit
def _decode_integer(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """From the low bits. At 1024 an fp16 steps by one, which spares the slow conversion unit."""
    SIGN: tl.constexpr = 1 << (BITS - 1)
    bits = (codes.to(tl.int16) & (2 * SIGN - 1)) ^ (0x6400 + SIGN)
    return bits.to(tl.float16, bitcast=True) - (1024.0 + SIGN)


@triton.jit
def _decode_nibble(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "e2m1":
        # Its sign, exponent and mantissa, in an fp16's places, make 2^-14 of the value.
        bits = codes.to(tl.int16)
        values = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True) * 16384.0
    else:
        values = _decode_integer(codes, 4)
    return values


@triton.jit
def _load_floats(pointers: tl.tensor) -> tl.tensor:
    """Scales or zero points, in float32. bf16 comes as int16, since cards before sm_80 lack the type."""
    values = tl.load(pointers)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _weights(
    starts: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    FP8_CORES: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """COLUMNS columns from `first`, of the rows at `starts`, decoded exactly."""
    if FORMAT == "int4" or FORMAT == "e2m1":
        at = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = _load(starts + at, 2 * at < columns, EVEN)
        tile = tl.interleave(_decode_nibble(pairs, FORMAT), _decode_nibble(pairs >> 4, FORMAT))
    else:
        at = first + tl.arange(0, COLUMNS)[None, :]
        tile = _load(starts + at, at < columns, EVEN)
        if FORMAT == "int8":
            tile = _decode_integer(tile, 8)
        elif tile.dtype == tl.uint8:
            tile = decode_e4m3(tile) if FORMAT == "e4m3" else decode_e5m2(tile)
        elif tile.dtype.is_fp8() and not FP8_CORES:
            tile = tile.to(tl.float16)
    return tile


@triton.jit
def _by_column(
    grid: tl.tensor, first: tl.tensor, groups: tl.tensor, GROUP: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A tile of scales or zeros, each repeated over its group's columns."""
    SPAN: tl.constexpr = GROUP if GROUP > 0 and GROUP < COLUMNS else COLUMNS
    at = tl.arange(0, COLUMNS // SPAN)[None, :]
    if GROUP > 0:
        at = tl.minimum(first // GROUP + at, groups - 1)
    values = _load_floats(grid + at)
    return tl.broadcast_to(values[:, :, None], grid.shape[0], COLUMNS // SPAN, SPAN).reshape(grid.shape[0], COLUMNS)


@triton.jit
def product_tile(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    read_token: tl.tensor,  # [TOKENS]: rows of `inputs`
    read_row: tl.tensor,  # [ROWS]: rows of the weights
    columns: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    FP8_CORES: tl.constexpr,
    GROUP: tl.constexpr,  # columns to a scale, or 0 for the whole row; divides COLUMNS or is a multiple of it
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,  # COLUMNS divides columns
) -> tl.tensor:
    """[ROWS, TOKENS]: weights @ inputs.T, since tensor cores take the left from registers and allow a narrow right."""
    input_starts, weight_starts = inputs + read_token[None, :] * columns, codes + read_row[:, None] * stride
    IS_REDUCED: tl.constexpr = FORMAT == "e4m3" and codes.dtype.element_ty == tl.uint8  # by E4M3_FACTOR
    SCALE_WEIGHTS: tl.constexpr = GROUP > 0 and (GROUP < COLUMNS or TOKENS == 1)
    # A lone token is multiplied element by element: a tensor core would pad it to 16, and a T4 has none for Triton.
    total = tl.zeros((ROWS, COLUMNS if TOKENS == 1 else TOKENS), tl.float32)

    for step in range(tl.cdiv(columns, COLUMNS)):
        first = step * COLUMNS
        weights = _weights(weight_starts, first, columns, FORMAT, FP8_CORES, COLUMNS, EVEN)
        if zeros is not None:
            weights -= _by_column(zeros + read_row[:, None] * groups, first, groups, GROUP, COLUMNS).to(tl.float16)
        if SCALE_WEIGHTS:
            factors = _by_column(scales + read_row[:, None] * groups, first, groups, GROUP, COLUMNS)
            if IS_REDUCED:
                factors *= E4M3_FACTOR
            weights = weights.to(tl.float32) * factors
        at = first + tl.arange(0, COLUMNS)
        if TOKENS == 1:
            # Read again for each row, so that threads need not trade values through shared memory.
            x = _load(input_starts + tl.broadcast_to(at[None, :], ROWS, COLUMNS), at[None, :] < columns, EVEN)
            total += weights.to(tl.float32) * x.to(tl.float32)
        else:
            x = _load(input_starts + at[:, None], at[:, None] < columns, EVEN)
            if not FP8_CORES:
                weights = weights.to(x.dtype)
            # FP8 cores add with few bits, so each step starts from zero. The limit also keeps Triton from undoing that.
            IMPRECISE: tl.constexpr = COLUMNS if FP8_CORES else None
            if GROUP > 0 and not SCALE_WEIGHTS:
                factor = _load_floats(scales + read_row * groups + first // GROUP)
                total += tl.dot(weights, x, max_num_imprecise_acc=IMPRECISE) * factor[:, None]
            elif FP8_CORES:
                total += tl.dot(weights, x, max_num_imprecise_acc=IMPRECISE)
            else:
                total = tl.dot(weights, x, total)

    if TOKENS == 1:
        total = tl.sum(total, 1, keep_dims=True)
    if IS_REDUCED and not SCALE_WEIGHTS:
        total *= E4M3_FACTOR
    if scales is not None and GROUP == 0:
        total *= _load_floats(scales + read_row)[:, None]
    total *= tl.load(input_scales + read_token)[None, :]
    if bias is not None:
        total += tl.load(bias + read_row)[:, None]
    return total


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    FP8_CORES: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """A program for each tile of the result."""
    # Neighbouring programs share weights, which are then read from memory once.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    # Past an edge a tile repeats the last row, and stores nothing.
    read_token, read_row = tl.minimum(token, tokens - 1).to(tl.int64), tl.minimum(row, rows - 1).to(tl.int64)
    total = product_tile(
        inputs, input_scales, codes, scales, zeros, bias, read_token, read_row, columns, stride, groups,
        FORMAT, FP8_CORES, GROUP, TOKENS, ROWS, COLUMNS, EVEN,
    )  # fmt: skip
    places = token.to(tl.int64)[None, :] * rows + row[:, None]
    inside = (token[None, :] < tokens) & (row[:, None] < rows)
    if residual is not None:
        total += tl.load(residual + places, inside, 0.0)
    tl.store(target + places, total, inside)
