"""Hands out the blocks of full-attention layers, and remembers what they hold so that prefixes can be reused.

Blocks form a tree: each names the block before it and the tokens computed into it. A block that
no sequence uses keeps its contents until its space is needed.
"""

from dataclasses import dataclass, field

from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.model.batch import shared_length

_ROOT = -1
# Only the newest blocks are searched for a partial match: a busy server has thousands, and one saves little.
_MOST_PARTIAL_MATCHES = 64


@dataclass
class _Block:
    parent: int
    tokens: list[int] = field(default_factory=list)
    users: int = 1


@dataclass
class BlockTable:
    """One sequence's blocks, and how many of its tokens they hold."""

    blocks: list[int] = field(default_factory=list)
    computed: int = 0


class BlockPool:
    """Evicts the least recently used block first, and a block only after all that continue it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blocks: dict[int, _Block] = {}
        self._children: dict[int, dict[int, None]] = {_ROOT: {}}  # the newest last
        self._never_used = 0
        self._empty: list[int] = []
        self._idle: dict[int, None] = {}  # least recently used first, and children before parents
        self._copies: list[tuple[int, int]] = []

    @property
    def free(self) -> int:
        return self.capacity - len(self._blocks) + len(self._idle)

    def take_copies(self) -> list[tuple[int, int]]:
        """(source, target) blocks to copy, in this order, before the next forward pass."""
        copies, self._copies = self._copies, []
        return copies

    def match(self, tokens: list[int]) -> BlockTable:
        """The blocks that hold the longest cached prefix of `tokens`. `share` makes a sequence's table of them."""
        # Sequences that ran side by side leave equal blocks, so several paths can match.
        parents, best, length = [_ROOT], _ROOT, 0
        while parents:
            wanted = tokens[length : length + BLOCK_TOKENS]
            children = [child for parent in parents for child in self._children[parent]]
            equal = [child for child in children if self._blocks[child].tokens == wanted]
            compared = equal or children[-_MOST_PARTIAL_MATCHES:]
            matches = {child: shared_length(self._blocks[child].tokens, wanted) for child in compared}
            if not (most := max(matches.values(), default=0)):
                break
            best = max(matches, key=matches.__getitem__)
            length += most
            parents = [child for child, count in matches.items() if count == BLOCK_TOKENS]
        blocks = []
        while best != _ROOT:
            blocks.append(best)
            best = self._blocks[best].parent
        return BlockTable(blocks[::-1], length)

    def count_in_use(self, blocks: list[int]) -> int:
        return sum(self._blocks[block].users > 0 for block in blocks)

    def share(self, blocks: list[int], tokens: list[int]) -> BlockTable:
        """A table for `tokens`, which `blocks` hold. Full blocks are shared, and a partly filled one is copied."""
        full, partial = divmod(len(tokens), BLOCK_TOKENS)
        table = BlockTable(blocks[:full], full * BLOCK_TOKENS)
        for block in table.blocks:
            self._use(block)
        if partial:
            self._extend_from(table, blocks[full], partial)
            self.commit(table, tokens, len(tokens))
        return table

    def _extend_from(self, table: BlockTable, source: int, count: int) -> None:
        block = self._blocks[source]
        if not block.users and len(block.tokens) == count:  # nobody would lose anything, so it needs no copy
            self._use(source)
            table.blocks.append(source)
            return
        # The source needs no protection from eviction: copies run in order, before any write.
        self.reserve(table, table.computed + count)
        self._copies.append((source, table.blocks[-1]))

    def reserve(self, table: BlockTable, length: int) -> None:
        """Makes room for `length` tokens."""
        while len(table.blocks) * BLOCK_TOKENS < length:
            number, parent = self._allocate(), table.blocks[-1] if table.blocks else _ROOT
            self._blocks[number] = _Block(parent)
            self._children[number] = {}
            self._children[parent][number] = None
            table.blocks.append(number)

    def commit(self, table: BlockTable, tokens: list[int], length: int) -> None:
        """Records that the table's blocks now hold `tokens[:length]`."""
        while (start := table.computed) < length:
            index = start // BLOCK_TOKENS
            table.computed = min((index + 1) * BLOCK_TOKENS, length)
            self._blocks[table.blocks[index]].tokens[start % BLOCK_TOKENS :] = tokens[start : table.computed]

    def release(self, table: BlockTable) -> None:
        while table.blocks:
            number = table.blocks.pop()
            block = self._blocks[number]
            block.users -= 1
            if block.users:
                continue
            if block.tokens:
                self._idle[number] = None
            else:
                self._forget(number)
                self._empty.append(number)
        table.computed = 0

    def _use(self, number: int) -> None:
        self._blocks[number].users += 1
        self._idle.pop(number, None)

    def _allocate(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._never_used < self.capacity:
            self._never_used += 1
            return self._never_used - 1
        number = next(iter(self._idle))
        del self._idle[number]
        self._forget(number)
        return number

    def _forget(self, number: int) -> None:
        del self._children[self._blocks.pop(number).parent][number]
        children = self._children.pop(number)
        assert not children, "a block is dropped only after its children"
