"""What a model remembers of a sequence, by kind, and how much of each kind to allocate.

The planner, the storage and the scheduler all take their sizes from here.
"""

from dataclasses import dataclass
from enum import Enum

from llama_wizard.memory import BLOCK_TOKENS, ceil_div

DRAFT_SLOTS = 4  # a recurrent model needs a spare slot for each draft token that it checks
_MOST_SNAPSHOTS = 10


class Kind(Enum):
    """A kind of state. Each has its own storage, numbered from 0."""

    PAGES = "pages"  # full attention: blocks of keys and values for every token
    WINDOW = "window"  # sliding-window attention: blocks that are recycled once the window has passed them
    RECURRENT = "recurrent"  # a slot of fixed size, which sums up all the tokens so far

    @property
    def can_rewind(self) -> bool:
        """Whether the latest tokens can be taken back. A recurrent state can only be restored from a saved copy."""
        return self is not Kind.RECURRENT


@dataclass(frozen=True)
class Capacity:
    """How many blocks or slots of each kind the storage has. A block or slot spans all the layers of its kind."""

    blocks: int  # the scheduler finds prefixes by these numbers, so a model without full attention has them too
    window_blocks: int = 0
    recurrent_slots: int = 0


@dataclass(frozen=True)
class StateSpec:
    """The kinds of state that a model's layers keep."""

    pages: bool = True
    window: int = 0  # the most tokens that a sliding-window layer attends to, the current one included; 0 if none
    recurrent: bool = False

    @property
    def kinds(self) -> tuple[Kind, ...]:
        present = {Kind.PAGES: self.pages, Kind.WINDOW: self.window > 0, Kind.RECURRENT: self.recurrent}
        return tuple(kind for kind in Kind if present[kind])

    @property
    def can_rewind(self) -> bool:
        return all(kind.can_rewind for kind in self.kinds)

    @property
    def blocks_per_window(self) -> int:
        """The most that a decoding sequence holds. Its window straddles blocks, and draft tokens can reach one more."""
        return ceil_div(self.window, BLOCK_TOKENS) + 2

    def capacity(self, blocks: int, max_batch_size: int, prefill_tokens: int) -> Capacity:
        """Enough windows and slots for a full batch, and for the snapshots from which later prompts resume."""
        holders = max_batch_size + snapshot_count(max_batch_size)
        window_blocks = holders * self.blocks_per_window + ceil_div(prefill_tokens, BLOCK_TOKENS)
        return Capacity(
            blocks=blocks,
            window_blocks=min(window_blocks, blocks) if self.window else 0,
            recurrent_slots=holders + DRAFT_SLOTS if self.recurrent else 0,
        )


def snapshot_count(max_batch_size: int) -> int:
    """How many snapshots fit beside a full batch. Few, since one can take over 100 MB."""
    return min(max_batch_size + 2, _MOST_SNAPSHOTS)
