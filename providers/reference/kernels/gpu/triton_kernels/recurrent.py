"""The recurrent layers. One program owns a part of a span's state, so it reads that part before anything writes it.

`spans` has four numbers for each span: its first row, its tokens, the slot of its state or -1 for zeros, and a spare.
`writes` has one for each row: the slot that takes the state after that row, or -1.
"""

import triton
import triton.language as tl

from llama_wizard.providers.reference.kernels.gpu.triton_kernels.rowwise import activate


@triton.jit
def convolve(
    source: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    spans: tl.tensor,
    writes: tl.tensor,
    target: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    TOKENS: tl.constexpr,  # at least TAPS - 1, so that only the first round of the loop reads the history
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes some channels of one span, in tiles of [token, tap, channel]."""
    span = spans + 4 * tl.program_id(0)
    first_row, count, slot = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    tap = tl.arange(0, PADDED_TAPS)[None, :, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    is_tap = (tap < TAPS) & (channel < channels)
    factors = tl.load(taps + tap * channels + channel, is_tap, 0.0)
    for done in range(0, count, TOKENS):
        token = done + tl.arange(0, TOKENS)[:, None, None]
        inside = (token < count) & is_tap
        read = token + tap - (TAPS - 1)  # negative for an input from before the span
        window = tl.load(source + (first_row + read) * channels + channel, inside & (read >= 0), 0.0)
        earlier = history + (slot * (TAPS - 1) + token + tap) * channels + channel
        window += tl.load(earlier, inside & (read < 0) & (slot >= 0), 0.0)
        total = tl.sum(window * factors, 1, keep_dims=True)
        if bias is not None:
            total += tl.load(bias + channel, channel < channels, 0.0)
        places = (first_row + token) * channels + channel
        tl.store(target + places, activate(total, ACTIVATION), (token < count) & (channel < channels))

        tl.debug_barrier()  # other threads may still be reading the slot that is about to be written
        saved = tl.load(writes + first_row + token, token < count, -1).to(tl.int64)
        places = (saved * (TAPS - 1) + tap - 1) * channels + channel
        tl.store(history + places, window, inside & (tap > 0) & (saved >= 0))


@triton.jit
def _unit(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, inside, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def delta_rule(
    qkv: tl.tensor,
    rates: tl.tensor,
    decay_log: tl.tensor,
    decay_bias: tl.tensor,
    matrices: tl.tensor,  # [slot, value head, KEY_DIM, PADDED_VALUE_DIM]
    spans: tl.tensor,
    writes: tl.tensor,
    target: tl.tensor,
    query_scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,  # KEY_DIM, rounded up to a power of two
    VALUES: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's state in registers, and takes a span's tokens in turn."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, count, slot = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    inside = is_key[:, None] & is_value[None, :]
    SLOT_SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * PADDED_VALUE_DIM
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    own = matrices + (head * KEY_DIM + key[:, None]) * PADDED_VALUE_DIM + value[None, :]
    state = tl.load(own + slot * SLOT_SIZE, inside & (slot >= 0), 0.0)
    decay_rate, bias = tl.exp(tl.load(decay_log + head)), tl.load(decay_bias + head)
    key_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key
    value_column = head * VALUE_DIM + value

    for token in range(count):
        row = first_row + token
        source = qkv + row * (2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM)
        q, k = _unit(source + key_column, is_key), _unit(source + KEY_WIDTH + key_column, is_key)
        v = tl.load(source + 2 * KEY_WIDTH + value_column, is_value, 0.0)
        rate = rates + row * 2 * VALUE_HEADS + head
        a = tl.load(rate + VALUE_HEADS) + bias
        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
        state *= tl.exp(-decay_rate * softplus)
        change = (v - tl.sum(state * k[:, None], 0)) / (1 + tl.exp(-tl.load(rate)))
        state += k[:, None] * change[None, :]
        recalled = tl.sum(state * q[:, None], 0) * query_scale
        tl.store(target + row * VALUE_HEADS * VALUE_DIM + value_column, recalled, is_value)
        saved = tl.load(writes + row).to(tl.int64)
        if saved >= 0:
            tl.store(own + saved * SLOT_SIZE, state, inside)
