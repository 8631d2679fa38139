"""One matrix product for every format: weight-only, or on FP8 tensor cores when the inputs are FP8 too."""

import triton
import triton.language as tl

from llama_wizard.providers.reference.kernels.gpu.triton_kernels.fp8 import E4M3_FACTOR, decode_e4m3, decode_e5m2
from llama_wizard.providers.reference.kernels.gpu.triton_kernels.superblocks import superblock_weights

_INT4_SHORTFALL = tl.constexpr(2.0**37)  # of the sums that `_word_product` makes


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
def _word_product(words: tl.tensor, x: tl.tensor, BIT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The four bits from BIT, times an input that came from fp16."""
    if FORMAT == "e2m1":
        product = _decode_nibble(words >> BIT, FORMAT).to(tl.float32) * x
    else:
        # Masked in place, the bits are a subnormal float32 of code * 2^(BIT - 149). The input makes up most of that.
        product = (words & (15 << BIT)).to(tl.float32, bitcast=True) * (x * 2.0 ** (112 - BIT))
    return product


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
def _group_weights(
    starts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # zero points if they are integers, and otherwise offsets
    read_row: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    FP8_CORES: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
    SCALED: tl.constexpr,  # it must be, for weights with offsets or in superblocks
) -> tl.tensor:
    """A tile of weights less their zero points. If SCALED, their whole values in float32."""
    if starts.dtype.element_ty == tl.uint8 and FORMAT != "e4m3" and FORMAT != "e5m2":
        weights = superblock_weights(starts, scales, zeros, read_row, first, columns, FORMAT, COLUMNS)
    else:
        weights = _weights(starts, first, columns, FORMAT, FP8_CORES, COLUMNS, EVEN)
        if zeros is not None:
            shifts = _by_column(zeros + read_row[:, None] * groups, first, groups, GROUP, COLUMNS)
            if zeros.dtype.element_ty == tl.int8:
                weights -= shifts.to(tl.float16)
        if SCALED:
            factors = _by_column(scales + read_row[:, None] * groups, first, groups, GROUP, COLUMNS)
            if FORMAT == "e4m3" and starts.dtype.element_ty == tl.uint8:
                factors *= E4M3_FACTOR
            weights = weights.to(tl.float32) * factors
        if zeros is not None and zeros.dtype.element_ty != tl.int8:
            weights += shifts
    return weights


@triton.jit
def _lone_by_words(
    input_starts: tl.tensor,
    weight_starts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    read_row: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One token's sums. A thread takes a word of eight codes from every row, and their eight inputs just once.

    So threads trade nothing until the end, and a group's scale and zero point cost one step for the eight.
    """
    total = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    input_quads = input_starts.to(tl.pointer_type(tl.int64))
    for first in range(0, columns // 8, COLUMNS // 8):
        at = first + tl.arange(0, COLUMNS // 8)[None, :]
        inside = at < columns // 8
        words = tl.load(tl.multiple_of(weight_starts + at, (4, 4)), inside, 0)  # the hint keeps it to a word a thread
        if FORMAT == "int4":
            words ^= -0x77777778  # 0x88888888, which adds 8 to every code
        sums, input_sum = tl.zeros_like(total), tl.zeros((1, COLUMNS // 8), tl.float32)
        for half in tl.static_range(2):
            quad = tl.load(input_quads + 2 * at + half, inside, 0)
            for place in tl.static_range(4):
                x = (quad >> (16 * place)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
                sums += _word_product(words >> (16 * half), x, 4 * place, FORMAT)
                input_sum += x
        group = read_row[:, None] * groups
        if GROUP > 0:
            group += tl.minimum(at // (GROUP // 8), groups - 1)
        if FORMAT == "int4":
            sums = sums * _INT4_SHORTFALL - 8 * input_sum
        if zeros is not None:
            sums -= _load_floats(zeros + group) * input_sum
        total += sums * _load_floats(scales + group) if GROUP > 0 else sums
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _sum_steps(
    input_starts: tl.tensor,
    weight_starts: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    read_row: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    FORMAT: tl.constexpr,
    FP8_CORES: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The sums over those steps of COLUMNS columns, with the scales of groups."""
    IS_REDUCED: tl.constexpr = FORMAT == "e4m3" and weight_starts.dtype.element_ty == tl.uint8  # by E4M3_FACTOR
    HAS_OFFSETS: tl.constexpr = zeros is not None and zeros.dtype.element_ty != tl.int8
    IS_COMPOUND: tl.constexpr = HAS_OFFSETS or FORMAT == "q3_k" or FORMAT == "q6_k" or FORMAT == "iq4_xs"
    SCALE_WEIGHTS: tl.constexpr = GROUP > 0 and (GROUP < COLUMNS or TOKENS == 1 or IS_COMPOUND)
    # A lone token is multiplied element by element: a tensor core would pad it to 16, and a T4 has none for Triton.
    total = tl.zeros((ROWS, COLUMNS if TOKENS == 1 else TOKENS), tl.float32)

    for step in range(first_step, last_step):
        first = step * COLUMNS
        weights = _group_weights(
            weight_starts, scales, zeros, read_row, first, columns, groups,
            FORMAT, FP8_CORES, GROUP, COLUMNS, EVEN, SCALE_WEIGHTS,
        )  # fmt: skip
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
    return total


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
    SPLITS: tl.constexpr = 1,  # among which the columns are shared, along the grid's third axis
) -> tl.tensor:
    """[ROWS, TOKENS]: weights @ inputs.T, since tensor cores take the left from registers and allow a narrow right."""
    input_starts, weight_starts = inputs + read_token[None, :] * columns, codes + read_row[:, None] * stride
    first_step, last_step = 0, tl.cdiv(columns, COLUMNS)
    if SPLITS > 1:
        first_step, last_step = tl.program_id(2) * last_step // SPLITS, (tl.program_id(2) + 1) * last_step // SPLITS
    if codes.dtype.element_ty == tl.int32:  # 4-bit codes in whole words, which have a loop of their own
        total = _lone_by_words(
            input_starts, weight_starts, scales, zeros, read_row, columns, groups, FORMAT, GROUP, ROWS, COLUMNS
        )
    else:
        total = _sum_steps(
            input_starts, weight_starts, scales, zeros, read_row, columns, groups, first_step, last_step,
            FORMAT, FP8_CORES, GROUP, TOKENS, ROWS, COLUMNS, EVEN,
        )  # fmt: skip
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
    SPLITS: tl.constexpr,
) -> None:
    """A program for each tile of the result and each share of the columns. `target` is [split, token, row]."""
    # Neighbouring programs share weights, which are then read from memory once.
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    # Past an edge a tile repeats the last row, and stores nothing.
    read_token, read_row = tl.minimum(token, tokens - 1).to(tl.int64), tl.minimum(row, rows - 1).to(tl.int64)
    total = product_tile(
        inputs, input_scales, codes, scales, zeros, bias, read_token, read_row, columns, stride, groups,
        FORMAT, FP8_CORES, GROUP, TOKENS, ROWS, COLUMNS, EVEN, SPLITS,
    )  # fmt: skip
    places = (tl.program_id(2) * tokens + token).to(tl.int64)[None, :] * rows + row[:, None]
    inside = (token[None, :] < tokens) & (row[:, None] < rows)
    if residual is not None:
        total += tl.load(residual + places, inside, 0.0)
    tl.store(target + places, total, inside)


@triton.jit
def widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    groups: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Weights in fp16, for the library's product. A scale for a whole row is left to `finish`."""
    row, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    read_row = tl.minimum(row, rows - 1).to(tl.int64)
    weights = _group_weights(
        codes + read_row[:, None] * stride, scales, zeros, read_row, first, columns, groups,
        FORMAT, False, GROUP, COLUMNS, False, GROUP > 0,
    )  # fmt: skip
    if FORMAT == "e4m3" and codes.dtype.element_ty == tl.uint8 and GROUP == 0:
        weights = weights.to(tl.float32) * E4M3_FACTOR
    at = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(target + read_row[:, None] * columns + at, weights, (row[:, None] < rows) & (at < columns))


@triton.jit(do_not_specialize=["tokens"])
def finish(
    parts: tl.tensor,  # [split, token, row]
    input_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,  # may be `parts`
    tokens: tl.tensor,
    rows: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Completes a split product or the library's, in one pass. The order is fixed, so the sum repeats exactly."""
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inside, total = row < rows, tl.zeros((ROWS,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tokens + token) * rows + row, inside, 0.0)
    if row_scales is not None:
        total *= _load_floats(row_scales + tl.minimum(row, rows - 1))
    if input_scales is not None:
        total *= tl.load(input_scales + token)
    if bias is not None:
        total += tl.load(bias + row, inside, 0.0)
    if residual is not None:
        total += tl.load(residual + token * rows + row, inside, 0.0)
    tl.store(target + token * rows + row, total, inside)
