"""What one forward pass computes, in plain integers."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.model.edits import Edits
from llama_wizard.state import Capacity


class StateWrite(NamedTuple):
    """Tells recurrent layers to save their state partway through a span, or at its end."""

    after: int  # how many of the span's tokens the saved state has read, from 1
    slot: int


# Span and Draw are made for every sequence in every step, and a frozen dataclass takes several times as long to make.
@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, and where each kind of layer keeps its state for them.

    Recurrent layers read `state_slot` before they write any slot, so it may be one of `state_writes`.
    The engine names it only as the first write, and its last write is always at the span's end.
    No other span of the batch uses a slot that this one writes.
    """

    tokens: list[int]
    start: int  # the first token's position
    blocks: list[int]  # the sequence's cache blocks, up to the last of these tokens
    outputs: int  # how many of the last tokens need logits
    # For sliding-window layers, indexed as `blocks` is. Entries behind the first token's window name any valid block.
    window_blocks: list[int] | None = None
    state_slot: int | None = None  # holds the recurrent state before the first token; None means zeros
    state_writes: tuple[StateWrite, ...] = ()  # in token order, each to a different slot

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def window_table(self) -> list[int]:
        """The block table of sliding-window layers. A span that has none for them uses the same numbers for both."""
        return self.blocks if self.window_blocks is None else self.window_blocks

    @classmethod
    def alone(cls, tokens: list[int], start: int, outputs: int, capacity: Capacity) -> "Span":
        """The next tokens of a sequence that has the whole cache to itself, for callers without a scheduler."""
        blocks = list(range(ceil_div(start + len(tokens), BLOCK_TOKENS)))
        ring = [block % capacity.window_blocks for block in blocks] if capacity.window_blocks else None
        if not capacity.recurrent_slots:
            return cls(tokens, start, blocks, outputs, ring)
        return cls(tokens, start, blocks, outputs, ring, 0 if start else None, (StateWrite(len(tokens), 0),))


@dataclass(slots=True)
class Draw:
    """How one row of logits becomes a token. `sampler.pick` defines it."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float  # 1 is off
    min_p: float  # 0 is off
    uniform: float  # in [0, 1): a point on the kept tokens' cumulative weights, in token order
    alternatives: int | None = None  # asks for the token's `Score`, with this many
    edits: Edits | None = None  # for a device to make first


@dataclass(frozen=True)
class Score:
    """Log-probabilities under the model itself, before any sampling setting."""

    logprob: float
    alternatives: list[tuple[int, float]]


def _slot(blocks: list[int], position: int) -> int:
    return blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS


class Batch:
    """Spans laid end to end, a row for each token."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.tokens = [token for span in spans for token in span.tokens]
        self.starts = [0, *accumulate(len(span.tokens) for span in spans)]
        self.positions: list[int] = []
        self.slots: list[int] = []  # block * BLOCK_TOKENS + offset
        self.output_rows: list[int] = []
        for span, end_row in zip(spans, self.starts[1:], strict=True):
            if len(span.tokens) == span.outputs == 1:  # most spans, and a card waits while they are laid out
                self.positions.append(span.start)
                self.slots.append(_slot(span.blocks, span.start))
                self.output_rows.append(end_row - 1)
            else:
                self.positions += range(span.start, span.end)
                self.slots += [_slot(span.blocks, position) for position in range(span.start, span.end)]
                self.output_rows += range(end_row - span.outputs, end_row)

    @cached_property
    def window_slots(self) -> list[int]:
        """As `slots`, in the blocks of sliding-window layers."""
        return [_slot(span.window_table, position) for span in self.spans for position in range(span.start, span.end)]


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens both lists start with."""
    # Whole runs are compared first, which is far quicker than one token at a time.
    run, shortest = 256, min(len(first), len(second))
    start = 0
    while start + run <= shortest and first[start : start + run] == second[start : start + run]:
        start += run
    return next((index for index in range(start, shortest) if first[index] != second[index]), shortest)
