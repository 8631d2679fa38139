"""Hands out KV cache blocks, and remembers what they hold so that prefixes can be reused.

Blocks form a tree: each names the block before it and the tokens computed into it. A block that
no sequence uses keeps its contents until its space is needed.
"""

from dataclasses import dataclass, field

from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.model.batch import shared_length

_ROOT = -1
_MOST_PARTIAL_MATCHES = 64  # a busy server's root has thousands of children, and part of a block saves little


@dataclass
class _Block:
    parent: int
    tokens: list[int] = field(default_factory=list)
    users: int = 1


@dataclass
class Lease:
    """One sequence's blocks, and how many of its tokens they hold."""

    blocks: list[int] = field(default_factory=list)
    computed: int = 0


class BlockPool:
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

    def lease(self, tokens: list[int]) -> Lease:
        """Starts a sequence with the longest prefix of `tokens` that is in the cache."""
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

        partial = length % BLOCK_TOKENS
        lease = Lease(computed=length - partial)
        block = self._blocks[best].parent if partial else best
        while block != _ROOT:
            self._use(block)
            lease.blocks.append(block)
            block = self._blocks[block].parent
        lease.blocks.reverse()
        if partial:
            self._extend_from(lease, best, partial)
            self.commit(lease, tokens, length)
        return lease

    def fork(self, lease: Lease, tokens: list[int]) -> Lease:
        """Shares the lease's full blocks, and copies the one that it is still filling."""
        full, partial = divmod(lease.computed, BLOCK_TOKENS)
        twin = Lease(lease.blocks[:full], full * BLOCK_TOKENS)
        for block in twin.blocks:
            self._use(block)
        if partial:
            self._extend_from(twin, lease.blocks[full], partial)
            self.commit(twin, tokens, lease.computed)
        return twin

    def _extend_from(self, lease: Lease, source: int, count: int) -> None:
        block = self._blocks[source]
        if not block.users and len(block.tokens) == count:  # we continue exactly where it ends
            self._use(source)
            lease.blocks.append(source)
            return
        # The source needs no protection from eviction: copies run in order, before any write.
        self.reserve(lease, lease.computed + count)
        self._copies.append((source, lease.blocks[-1]))

    def reserve(self, lease: Lease, length: int) -> None:
        """Makes room for `length` tokens."""
        while len(lease.blocks) < ceil_div(length, BLOCK_TOKENS):
            number, parent = self._allocate(), lease.blocks[-1] if lease.blocks else _ROOT
            self._blocks[number] = _Block(parent)
            self._children[number] = {}
            self._children[parent][number] = None
            lease.blocks.append(number)

    def commit(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Records that the lease's blocks now hold `tokens[:length]`."""
        for index in range(lease.computed // BLOCK_TOKENS, ceil_div(length, BLOCK_TOKENS)):
            start = index * BLOCK_TOKENS
            self._blocks[lease.blocks[index]].tokens = tokens[start : min(start + BLOCK_TOKENS, length)]
        lease.computed = length

    def release(self, lease: Lease) -> None:
        while lease.blocks:
            number = lease.blocks.pop()
            block = self._blocks[number]
            block.users -= 1
            if block.users:
                continue
            if block.tokens:
                self._idle[number] = None
            else:
                self._forget(number)
                self._empty.append(number)
        lease.computed = 0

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
