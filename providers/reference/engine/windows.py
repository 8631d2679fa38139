"""Hands out the blocks of sliding-window layers, and takes each back once the window has passed it."""

from dataclasses import dataclass, field

from llama_wizard.memory import BLOCK_TOKENS, ceil_div


@dataclass
class WindowTable:
    """A block for each BLOCK_TOKENS positions. The entries before `first` are not its own, and are never read."""

    blocks: list[int] = field(default_factory=list)
    first: int = 0

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first :]


class WindowPool:
    """Counts each block's holders. A position is written once, so sequences and snapshots can share a block."""

    def __init__(self, capacity: int, window: int) -> None:
        self.capacity = capacity
        self._window = window
        self._holders = [0] * capacity
        self._free = list(reversed(range(capacity)))  # a stack, so that few blocks are ever touched

    @property
    def free(self) -> int:
        return len(self._free)

    def first_block(self, position: int) -> int:
        """The index in a table of the oldest block that the token at `position` attends to."""
        return max(position - self._window + 1, 0) // BLOCK_TOKENS

    def append(self, table: WindowTable) -> None:
        """Adds a free block to the table."""
        block = self._free.pop()
        self._holders[block] = 1
        table.blocks.append(block)

    def share(self, table: WindowTable, position: int, with_partial: bool) -> WindowTable:
        """A table of what the token at `position` attends to, with or without the block that is still being filled."""
        count = ceil_div(position, BLOCK_TOKENS) if with_partial else position // BLOCK_TOKENS
        shared = WindowTable(table.blocks[:count], self.first_block(position))
        for block in shared.held:
            self._holders[block] += 1
        return shared

    def slide(self, table: WindowTable, position: int) -> None:
        """Gives up the blocks that lie behind the window of the token at `position`."""
        self._drop(table, self.first_block(position))

    def release(self, table: WindowTable) -> None:
        self._drop(table, len(table.blocks))

    def _drop(self, table: WindowTable, first: int) -> None:
        for block in table.blocks[table.first : first]:
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free.append(block)
        table.first = first
