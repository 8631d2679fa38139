"""A batch as one array of integers, so that it reaches the card in a single copy."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llama_wizard.memory import BLOCK_TOKENS, ceil_div, round_up
from llama_wizard.providers.reference.kernels.gpu import work_items
from llama_wizard.providers.reference.model.batch import Batch

_SPAN_NUMBERS = 4
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class Shape:
    """All that a CUDA graph fixes."""

    tokens: int
    outputs: int
    tiles: int
    tile_tokens: int  # how many of a sequence's tokens attend together
    window: int = 0  # the widest of sliding-window layers, which get slots, items and tables of their own
    spans: int = 0  # described only for recurrent layers
    spare: int = 1  # work items beyond one for each tile, among which long contexts are split

    @classmethod
    def of(cls, batch: Batch, tile_tokens: int, window: int = 0, is_recurrent: bool = False, spare: int = 1) -> "Shape":
        tiles = sum(ceil_div(len(span.tokens), tile_tokens) for span in batch.spans)
        spans = len(batch.spans) if is_recurrent else 0
        return cls(len(batch.tokens), len(batch.output_rows), tiles, tile_tokens, window, spans, spare)

    @property
    def items(self) -> int:
        return min(self.tiles + self.spare, self.tiles * work_items.MOST_SPLITS)

    @property
    def merges(self) -> int:
        return min(self.tiles, self.spare)

    @property
    def merges_start(self) -> int:
        """Within one kind's part."""
        return self.section + work_items.ITEM_NUMBERS * self.items

    @property
    def section(self) -> int:
        """The length of a part of the array that has a number for each token."""
        return round_up(self.tokens, _ALIGNMENT)

    @property
    def paging(self) -> int:
        """The length of one kind's slots, items and merges."""
        return self.merges_start + work_items.MERGE_NUMBERS * self.merges

    @property
    def kinds(self) -> int:
        return 2 if self.window else 1

    @property
    def recurrent_start(self) -> int:
        return 2 * self.section + self.kinds * self.paging

    @property
    def tables_start(self) -> int:
        return self.recurrent_start + (self.section + _SPAN_NUMBERS * self.spans if self.spans else 0)


class Paging(NamedTuple):
    """What attention needs of one kind of cache."""

    slots: Tensor
    items: Tensor
    merges: Tensor


class Step:
    """Views of the array that `encode` makes.

    In order: positions, output rows, each kind's `Paging`, state writes and spans, and block tables.
    """

    def __init__(self, numbers: Tensor, shape: Shape) -> None:
        self.shape = shape
        self.positions, output_rows = numbers[: 2 * shape.section].view(2, -1)
        self.output_rows = output_rows[: shape.outputs]
        kinds = numbers[2 * shape.section : shape.recurrent_start].view(shape.kinds, -1)
        sections = [shape.section, shape.merges_start]
        self.pages, self.windows = (Paging(*kinds[at].tensor_split(sections)) for at in (0, -1))
        self.slots = self.pages.slots
        recurrent = numbers[shape.recurrent_start : shape.tables_start]
        self.state_writes, self.spans = recurrent[: shape.section], recurrent[shape.section :]
        self.tables = numbers[shape.tables_start :]


def _recurrent_numbers(batch: Batch, shape: Shape) -> list[int]:
    """The state writes and the spans, as triton_kernels/recurrent.py reads them."""
    writes: list[int] = [-1] * shape.section
    spans: list[int] = []
    for span, first_row in zip(batch.spans, batch.starts, strict=False):
        spans += (first_row, len(span.tokens), -1 if span.state_slot is None else span.state_slot, 0)
        for after, slot in span.state_writes:
            writes[first_row + after - 1] = slot
    return writes + spans + [0, 0, -1, 0] * (shape.spans - len(batch.spans))


def encode(batch: Batch, shape: Shape) -> Tensor:
    """Where the shape is larger than the batch, rows store nothing and items and spans hold no token."""
    header = np.zeros(shape.tables_start, np.int32)
    header[: len(batch.positions)] = batch.positions
    header[shape.section :][: len(batch.output_rows)] = batch.output_rows
    tables: list[int] = []
    for kind in range(shape.kinds):
        slots = batch.window_slots if kind else batch.slots
        tiles: list[int] = []
        for span, first_row in zip(batch.spans, batch.starts, strict=False):
            if (count := len(span.tokens)) <= shape.tile_tokens:  # most spans, which the loop would slow
                tiles += (first_row, count, span.start, len(tables))
            else:
                for done in range(0, count, shape.tile_tokens):
                    tiles += (first_row + done, min(shape.tile_tokens, count - done), span.start + done, len(tables))
            tables += (span.window_table if kind else span.blocks)[: ceil_div(span.start + count, BLOCK_TOKENS)]
        own = header[2 * shape.section + kind * shape.paging :]
        own[: shape.section] = -1
        own[: len(slots)] = slots
        items, merges = work_items.cut(np.array(tiles, np.int32).reshape(-1, 4), kind and shape.window, shape.spare)
        own[shape.section :][: items.size] = items.ravel()
        own[shape.merges_start :][: merges.size] = merges.ravel()
    if shape.spans:
        header[shape.recurrent_start :] = _recurrent_numbers(batch, shape)
    # struct converts a long list several times as fast as numpy does.
    return torch.from_numpy(np.concatenate([header, np.frombuffer(struct.pack(f"{len(tables)}i", *tables), np.int32)]))
