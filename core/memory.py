"""The sizes of matrices and cache blocks. footprint.py adds them up for a model."""

from llama_wizard.schemes import BITS, SUPERBLOCK_SIZE, Scheme

BLOCK_TOKENS = 32
VALUE_ALIGNMENT = 32  # a cached value head is padded to whole vectors


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def matrix_bytes(rows: int, columns: int, scheme: Scheme) -> int:
    if scheme.superblock:
        return rows * ceil_div(columns, SUPERBLOCK_SIZE) * scheme.superblock.size
    scale_size = 4 if scheme.is_fp8 else 2 if scheme.is_quantized else 0
    scale_size += 1 if scheme.has_zeros else 4 if scheme.has_offsets else 0
    scales = ceil_div(columns, scheme.columns_per_scale(columns))
    return rows * (columns * BITS[scheme.format] // 8 + scales * scale_size)


def cache_blocks(max_seq_len: int, max_batch_size: int) -> int:
    """Enough for every running sequence at full length, so none is ever preempted."""
    return max_batch_size * ceil_div(max_seq_len, BLOCK_TOKENS)
