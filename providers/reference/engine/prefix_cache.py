"""One model's state of every kind, as integers: who holds which blocks and slots, and what can be reused.

A sequence takes a `lease`, gets a `span` for each step, `commit`s the tokens that turned out right,
and is `release`d. Whoever asks for blocks checks `has_room` first.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.engine.blocks import BlockPool, BlockTable
from llama_wizard.providers.reference.engine.snapshots import Snapshot, Snapshots
from llama_wizard.providers.reference.engine.windows import WindowPool, WindowTable
from llama_wizard.providers.reference.model.batch import Span, StateWrite
from llama_wizard.providers.reference.model.forward import Cache
from llama_wizard.providers.reference.model.limits import MAX_DRAFT_TOKENS, Limits
from llama_wizard.state import DRAFT_SLOTS, Kind, StateSpec

_SNAPSHOTS_PER_PLACE = 8  # short windows take few blocks, but every new prompt is compared with every snapshot


@dataclass(eq=False)
class Lease:
    """What one sequence holds of each kind of state."""

    tokens: list[int] = field(default_factory=list)  # those that the state is right for
    pages: BlockTable = field(default_factory=BlockTable)
    window: WindowTable = field(default_factory=WindowTable)
    # Recurrent state, by how many tokens it has read. Between steps there is one entry, at `computed`.
    slots: dict[int, int] = field(default_factory=dict)
    snapshot_at: set[int] = field(default_factory=set)  # positions ahead at which to take a snapshot
    pinned: list[Snapshot] = field(default_factory=list)

    @property
    def computed(self) -> int:
        return self.pages.computed


class PrefixCache:
    """Decides where state lies. The tensors are the model's, and only `run_copies` touches them."""

    def __init__(self, limits: Limits, state: StateSpec) -> None:
        capacity = limits.capacity(state)
        self._limits = limits
        self._state = state
        self._needs_snapshots = bool(state.window or state.recurrent)
        self._fits_every_context = capacity.blocks >= limits.max_table_entries
        self.pages = BlockPool(capacity.blocks)
        self._windows = WindowPool(capacity.window_blocks, state.window)
        self._free_slots = list(reversed(range(capacity.recurrent_slots)))  # a stack, so that few are ever touched
        most_snapshots = capacity.recurrent_slots or _SNAPSHOTS_PER_PLACE * (limits.max_batch_size + 1)
        self._snapshots = Snapshots(most_snapshots, self._windows, self._free_slots)
        self._copies: list[tuple[Kind, int, int]] = []
        self._leases: set[Lease] = set()

    def run_copies(self, storage: Cache) -> None:
        """Makes the copies that leases and forks have asked for. Call it before every forward pass.

        They run in order and before any write, so a source needs no protection from eviction.
        """
        for source, target in self.pages.take_copies():
            if self._state.pages:
                storage.copy_block(source, target)
        copies, self._copies = self._copies, []
        for kind, source, target in copies:
            if kind is Kind.WINDOW:
                storage.copy_window_block(source, target)
            else:
                storage.copy_slot(source, target)

    def has_room(self, lengths: Iterable[tuple[Lease, int]], shared_blocks: int = 0) -> bool:
        """Whether each lease can grow to its length, given that `shared_blocks` of those needed are already in use."""
        if self._fits_every_context:
            return True
        block_counts = {lease: ceil_div(length, BLOCK_TOKENS) for lease, length in lengths}
        pages = sum(max(count - len(lease.pages.blocks), 0) for lease, count in block_counts.items())
        return pages - shared_blocks <= self.pages.free and self._has_windows(block_counts)

    def _has_windows(self, block_counts: dict[Lease, int]) -> bool:
        if not self._state.window:
            return True
        # A lease gives blocks back as it goes, so it never holds more than a window and one step's tokens.
        whole, sliding = 0, ceil_div(self._limits.prefill_tokens, BLOCK_TOKENS)
        for lease, count in block_counts.items():
            missing = max(count - len(lease.window.blocks), 0)
            whole += missing
            sliding += min(missing, self._state.blocks_per_window - len(lease.window.blocks) + lease.window.first)
        return self._can_take_windows(min(whole, sliding))

    def _can_take_windows(self, count: int) -> bool:
        """Blocks that only snapshots hold count as free, since snapshots can be evicted."""
        if count <= self._windows.free:
            return True
        leased = {block for lease in self._leases for block in lease.window.held}
        return count <= self._windows.capacity - len(leased)

    def can_fork(self, lease: Lease) -> bool:
        if not lease.computed % BLOCK_TOKENS:
            return True
        return self.pages.free > 0 and (not self._state.window or self._can_take_windows(1))

    def shared_blocks(self, tokens: list[int]) -> int:
        """How many blocks a lease of these tokens would share with running sequences."""
        match = self.pages.match(tokens)
        length, _ = self._resume_point(tokens[: match.computed])
        return self.pages.count_in_use(match.blocks[: length // BLOCK_TOKENS])

    @property
    def draft_room(self) -> int:
        """How many draft tokens one step can check.

        On a recurrent model each takes a slot: any that is free, but snapshots are evicted only for the first few.
        """
        if self._state.can_rewind:
            return self._limits.max_batch_size * MAX_DRAFT_TOKENS
        taken = sum(len(lease.slots) - 1 for lease in self._leases)
        return max(len(self._free_slots), DRAFT_SLOTS - taken)

    def _resume_point(self, cached: list[int]) -> tuple[int, Snapshot | None]:
        return self._snapshots.find(cached) if self._needs_snapshots else (len(cached), None)

    def lease(self, tokens: list[int], history_length: int) -> Lease:
        """Starts a sequence from the longest prefix of `tokens` for which every kind of state is there.

        A snapshot will be taken after `history_length` tokens.
        """
        match = self.pages.match(tokens)
        cached = match.computed
        length, snapshot = self._resume_point(tokens[:cached])
        lease = Lease(tokens[:length], self.pages.share(match.blocks, tokens[:length]))
        self._leases.add(lease)
        if snapshot:
            self._snapshots.use(snapshot)
            self._inherit(lease, snapshot.window, snapshot.slot)
            if history_length <= length:
                self._pin(lease, snapshot)
        elif self._state.recurrent:
            lease.slots[0] = self._take_slot()
        if self._needs_snapshots:
            wanted = {history_length}
            if cached - length >= BLOCK_TOKENS:  # two prompts part here, as after a system prompt, so more may
                wanted.add(cached)
            if self._state.can_rewind:  # for other answers to this prompt; it shares its blocks, so it costs little
                wanted.add(len(tokens))
            lease.snapshot_at = {position for position in wanted if position > length}
        return lease

    def fork(self, lease: Lease) -> Lease:
        """A lease with the same tokens. It shares full blocks, and gets copies of all that is still written to."""
        twin = Lease(list(lease.tokens), self.pages.share(lease.pages.blocks, lease.tokens))
        self._leases.add(twin)
        self._inherit(twin, lease.window, lease.slots.get(lease.computed))
        return twin

    def _inherit(self, lease: Lease, window: WindowTable, slot: int | None) -> None:
        if self._state.window:
            lease.window = self._windows.share(window, lease.computed, with_partial=False)
            if lease.computed % BLOCK_TOKENS:
                source = window.blocks[lease.computed // BLOCK_TOKENS]
                self._reserve_window(lease, lease.computed)
                self._copy(Kind.WINDOW, source, lease.window.blocks[-1])
        if slot is not None:
            lease.slots[lease.computed] = self._take_slot()
            self._copy(Kind.RECURRENT, slot, lease.slots[lease.computed])

    def _copy(self, kind: Kind, source: int, target: int) -> None:
        if source != target:  # they are equal when the source's own snapshot was evicted to make room
            self._copies.append((kind, source, target))

    def reserve(self, lease: Lease, length: int) -> None:
        """Takes the blocks for `length` tokens."""
        self.pages.reserve(lease.pages, length)
        if self._state.window:
            self._reserve_window(lease, length)

    def _reserve_window(self, lease: Lease, length: int) -> None:
        while len(lease.window.blocks) * BLOCK_TOKENS < length:
            while not self._windows.free:
                self._snapshots.evict()
            self._windows.append(lease.window)

    def _take_slot(self) -> int:
        if not self._free_slots:
            self._snapshots.evict()
        return self._free_slots.pop()

    def span(self, lease: Lease, tokens: list[int], start: int, outputs: int, drafts: int = 0) -> Span:
        """Makes room to compute `tokens` from `start`. The last `drafts` of them may be taken back afterwards."""
        end = start + len(tokens)
        self.reserve(lease, end)
        window = lease.window.blocks if self._state.window else None
        if not self._state.recurrent:
            return Span(tokens, start, lease.pages.blocks, outputs, window)
        source = lease.slots[start] if start else None
        writes = self._plan_writes(lease, start, end, drafts)
        return Span(tokens, start, lease.pages.blocks, outputs, window, source, writes)

    def _plan_writes(self, lease: Lease, start: int, end: int, drafts: int) -> tuple[StateWrite, ...]:
        """Gives a slot to each position that the sequence may go on from, and to snapshots while slots last."""
        kept = set(range(end - drafts, end + 1))
        obtainable = len(self._free_slots) + len(self._snapshots) - drafts
        for position in sorted(lease.snapshot_at - kept):
            if start <= position < end and obtainable > 0:
                kept.add(position)
                obtainable -= 1
        positions = sorted(kept - {start})
        if start not in kept:
            lease.slots[positions[0]] = lease.slots.pop(start)  # advanced in place
        for position in positions:
            if position not in lease.slots:
                lease.slots[position] = self._take_slot()
        return tuple(StateWrite(position - start, lease.slots[position]) for position in positions)

    def commit(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Records that the state is right for `tokens[:length]`, and drops what was computed beyond them."""
        lease.tokens += tokens[len(lease.tokens) : length]
        self.pages.commit(lease.pages, tokens, length)
        if not self._needs_snapshots:
            return
        for position in sorted(lease.snapshot_at):
            if position < length:
                lease.snapshot_at.remove(position)
                if snapshot := self._take_snapshot(lease, position):
                    self._pin(lease, snapshot)
        for position in [position for position in lease.slots if position != length]:
            self._free_slots.append(lease.slots.pop(position))
        if self._state.window:
            self._windows.slide(lease.window, length)

    def _take_snapshot(self, lease: Lease, position: int) -> Snapshot | None:
        if self._state.recurrent and position not in lease.slots:
            return None
        window = self._windows.share(lease.window, position, with_partial=True) if self._state.window else WindowTable()
        return self._snapshots.add(Snapshot(lease.tokens[:position], window, lease.slots.pop(position, None)))

    @staticmethod
    def _pin(lease: Lease, snapshot: Snapshot) -> None:
        snapshot.pins += 1
        lease.pinned.append(snapshot)

    def release(self, lease: Lease, take_snapshot: bool = True) -> None:
        """Ends the lease. Its state stays in the cache until the space is needed."""
        self._leases.remove(lease)
        for snapshot in lease.pinned:
            self._snapshots.unpin(snapshot)
        if take_snapshot and self._needs_snapshots and lease.computed:
            self._take_snapshot(lease, lease.computed)
        self._free_slots += lease.slots.values()
        self._windows.release(lease.window)
        self.pages.release(lease.pages)
