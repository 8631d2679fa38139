"""A batch as one array of integers, so that it reaches the card in a single copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llama_wizard.memory import BLOCK_TOKENS, ceil_div, round_up
from llama_wizard.providers.reference.model.batch import Batch

_TILE_NUMBERS = 4
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class Shape:
    """All that a CUDA graph fixes."""

    tokens: int
    outputs: int
    tiles: int
    tile_tokens: int  # how many of a sequence's tokens attend together

    @classmethod
    def of(cls, batch: Batch, tile_tokens: int) -> "Shape":
        tiles = sum(ceil_div(len(span.tokens), tile_tokens) for span in batch.spans)
        return cls(len(batch.tokens), len(batch.output_rows), tiles, tile_tokens)

    @property
    def section(self) -> int:
        return round_up(self.tokens, _ALIGNMENT)

    @property
    def tables_start(self) -> int:
        return 3 * self.section + _TILE_NUMBERS * self.tiles


class Step:
    """Views of the array that `encode` makes."""

    def __init__(self, numbers: Tensor, shape: Shape) -> None:
        self.shape = shape
        self.positions, self.slots, output_rows = numbers[: 3 * shape.section].view(3, -1)
        self.output_rows = output_rows[: shape.outputs]
        self.tiles, self.tables = numbers[3 * shape.section : shape.tables_start], numbers[shape.tables_start :]


def encode(batch: Batch, shape: Shape) -> Tensor:
    """Where the shape is larger than the batch, rows store nothing and tiles hold no token."""
    tiles: list[int] = []
    tables: list[int] = []
    for span, first_row in zip(batch.spans, batch.starts, strict=False):
        for done in range(0, len(span.tokens), shape.tile_tokens):
            tiles += (first_row + done, min(shape.tile_tokens, len(span.tokens) - done), span.start + done, len(tables))
        tables += span.blocks[: ceil_div(span.start + len(span.tokens), BLOCK_TOKENS)]
    numbers = np.zeros(shape.tables_start + len(tables), np.int32)
    numbers[shape.section : 2 * shape.section] = -1
    for index, values in enumerate((batch.positions, batch.slots, batch.output_rows, tiles)):
        numbers[index * shape.section :][: len(values)] = values
    numbers[shape.tables_start :] = tables
    return torch.from_numpy(numbers)
