"""The arithmetic of a model's memory. The engine allocates by the same sums."""

from llama_wizard.architecture import ModelSpec
from llama_wizard.schemes import BITS, CacheFormat, FloatFormat, Scheme

BLOCK_TOKENS = 32
VALUE_ALIGNMENT = 32  # a cached value head is padded to whole vectors


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def matrix_bytes(rows: int, columns: int, scheme: Scheme) -> int:
    scale_size = 4 if scheme.is_fp8 else 2 + scheme.has_zeros if scheme.is_quantized else 0
    scales = ceil_div(columns, scheme.columns_per_scale(columns))
    return rows * (columns * BITS[scheme.format] // 8 + scales * scale_size)


def weights_bytes(spec: ModelSpec, scheme: Scheme, head: Scheme) -> int:
    """The matrices that every step reads, all in one scheme. The embedding table stays mapped from the checkpoint."""
    layer = sum(matrix_bytes(rows, columns, scheme) for rows, columns in spec.layer_matrices())
    return spec.layers * layer + matrix_bytes(spec.vocab_size, spec.hidden_size, head)


def default_cache_format(spec: ModelSpec, scheme: Scheme, half: FloatFormat, fp8_checkpoint: bool) -> CacheFormat:
    """What `kv_cache_dtype: auto` means. `fp8_checkpoint` is whether the checkpoint asks for an FP8 cache."""
    if spec.fallback:
        return "fp32"
    if fp8_checkpoint:
        return "e4m3"
    return "fp32" if scheme.format == "fp32" else "fp16" if spec.needs_fp16_keys else half


def cache_blocks(max_seq_len: int, max_batch_size: int) -> int:
    """Enough for every running sequence at full length, so none is ever preempted."""
    return max_batch_size * ceil_div(max_seq_len, BLOCK_TOKENS)


def kv_cache_bytes(spec: ModelSpec, blocks: int, format: CacheFormat) -> int:
    head = spec.head_dim + round_up(spec.head_dim, VALUE_ALIGNMENT)
    return spec.layers * blocks * BLOCK_TOKENS * spec.kv_heads * head * BITS[format] // 8
