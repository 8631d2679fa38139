"""The tile sizes worth trying for a product, by card and by number of tokens."""

import bisect
from typing import NamedTuple

from llama_wizard import gpu_kernels
from llama_wizard.hardware import Gpu
from llama_wizard.schemes import BITS, BLOCK_SIZE, Scheme

# Token counts are tuned in ranges. These are the first of each.
TOKEN_RANGES = (1, 2, 5, 17, gpu_kernels.FP8_CORES_FROM_TOKENS, 257)
_SHORTEST_FP8_DOT = 32


class Tile(NamedTuple):
    """The part of a product that one program takes, and how it is compiled."""

    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int
    fp8_cores: bool = False
    fp8_type: bool = False  # the card converts FP8 itself, which is quicker than moving its bits
    library: bool = False  # torch's own product takes the whole matrix, and the sizes are unused
    splits: int = 1  # the programs that share the columns of one tile (split-K)


_ELEMENTWISE = [Tile(1, 8, 512, 4, 1), Tile(1, 8, 1024, 8, 1)]
_FEW = [Tile(16, 32, 256, 2, 4), Tile(16, 64, 256, 4, 4)]
_BY_RANGE = (
    _ELEMENTWISE + _FEW,
    _FEW,
    _FEW,
    [Tile(32, 64, 128, 4, 4), Tile(64, 64, 128, 4, 4)],
    [Tile(64, 64, 128, 4, 4), Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)],
    [Tile(128, 128, 128, 8, 3), Tile(128, 128, 64, 8, 4)],
)
# Before sm_80 Triton multiplies without tensor cores, in code that grows with the tile.
_TURING_FEW, _TURING_MANY = [Tile(16, 32, 32, 4, 2)], [Tile(64, 64, 32, 8, 2)]
_TURING_BY_RANGE = (_ELEMENTWISE, _ELEMENTWISE + _TURING_FEW, _TURING_FEW, _TURING_FEW, _TURING_MANY, _TURING_MANY)


def token_range(tokens: int) -> int:
    return bisect.bisect_right(TOKEN_RANGES, tokens) - 1


def shared_memory(gpu: Gpu) -> int:
    """The most that one program may use."""
    if gpu.platform == "rocm" or gpu.capability < (8, 0):
        return 64 * 1024
    return {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}.get(gpu.capability, 99) * 1024


def group_of(scheme: Scheme) -> int:
    """The columns that share a scale, or 0 for a whole row."""
    return BLOCK_SIZE if scheme.granularity == "block" else scheme.group_size


def _fitted(tile: Tile, scheme: Scheme, gpu: Gpu) -> Tile:
    if tile.tokens == 1:  # uses registers alone
        return tile._replace(columns=8 * 32 * tile.warps) if BITS[scheme.format] == 4 else tile  # a word a thread
    if tile.fp8_cores and group_of(scheme):
        tile = tile._replace(columns=min(tile.columns, group_of(scheme)))
    if gpu.platform == "rocm":
        tile = tile._replace(stages=2)
    loaded = tile.rows * BITS[scheme.format] // 8 + tile.tokens * (1 if tile.fp8_cores else 2)
    decoded = 0 if tile.fp8_cores else 2 * tile.rows
    while (tile.stages * loaded + decoded) * tile.columns > shared_memory(gpu):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(columns=tile.columns // 2)
    return tile


def candidates(gpu: Gpu, scheme: Scheme, tokens: int) -> list[list[Tile]]:
    """Each kernel's tiles, the best kernel first."""
    tiles = (_BY_RANGE if gpu_kernels.has_bf16(gpu) else _TURING_BY_RANGE)[token_range(tokens)]
    converts = scheme.format == "e4m3" and gpu.has_fp8_cores  # e5m2 is just the top half of an fp16
    suits_cores = (
        scheme.is_fp8
        and gpu.has_fp8_cores
        and tokens >= gpu_kernels.FP8_CORES_FROM_TOKENS
        and not 0 < group_of(scheme) < _SHORTEST_FP8_DOT
    )
    return [
        list(
            dict.fromkeys(
                _fitted(tile._replace(fp8_cores=cores, fp8_type=cores or converts), scheme, gpu) for tile in tiles
            )
        )
        for cores in ([True, False] if suits_cores else [False])
    ]
