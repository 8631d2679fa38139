"""Saved window and recurrent state, from which a later prompt with the same beginning can resume.

Full attention keeps every token, so a prompt can resume anywhere. Windows and recurrent state describe one
position only, so they are saved at the few positions that are likely to be asked for again.
"""

from dataclasses import dataclass

from llama_wizard.providers.reference.engine.windows import WindowPool, WindowTable
from llama_wizard.providers.reference.model.batch import shared_length


@dataclass(eq=False)
class Snapshot:
    """The state after `tokens`. It holds its window blocks and its slot until it is evicted."""

    tokens: list[int]
    window: WindowTable
    slot: int | None
    uses: int = 0
    pins: int = 0  # running sequences whose next turn will need it


class Snapshots:
    """Evicts the least recently used snapshot first, and returns what it held to `windows` and `free_slots`."""

    def __init__(self, most: int, windows: WindowPool, free_slots: list[int]) -> None:
        self._most = most
        self._windows = windows
        self._free_slots = free_slots
        self._kept: dict[Snapshot, None] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, tokens: list[int]) -> tuple[int, Snapshot | None]:
        """The longest prefix of `tokens` that a snapshot can restore, and that snapshot."""
        lengths = {snapshot: self._restorable(snapshot, tokens) for snapshot in self._kept}
        longest = max(lengths.values(), default=0)
        return longest, max(lengths, key=lengths.__getitem__) if longest else None

    def _restorable(self, snapshot: Snapshot, tokens: list[int]) -> int:
        length = shared_length(snapshot.tokens, tokens)
        if snapshot.slot is not None:
            return length if length == len(snapshot.tokens) else 0
        # A window can be rewound for as long as it needs no block that has been given up.
        return length if self._windows.first_block(length) >= snapshot.window.first else 0

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Keeps the snapshot, or an equal one that is already here, and returns the one kept."""
        for other in self._kept:
            if other.tokens == snapshot.tokens:
                self._free(snapshot)
                self._refresh(other)
                return other
        if len(self._kept) == self._most:
            self.evict()
        self._kept[snapshot] = None
        return snapshot

    def use(self, snapshot: Snapshot) -> None:
        """A chat resumes from a snapshot once and then has a later one, so only a second use shows lasting worth."""
        snapshot.uses += 1
        if snapshot.uses > 1:
            self._refresh(snapshot)

    def unpin(self, snapshot: Snapshot) -> None:
        snapshot.pins -= 1
        self._refresh(snapshot)

    def evict(self) -> None:
        snapshot = min(self._kept, key=lambda snapshot: snapshot.pins > 0)
        del self._kept[snapshot]
        self._free(snapshot)

    def _refresh(self, snapshot: Snapshot) -> None:
        if snapshot in self._kept:
            self._kept[snapshot] = self._kept.pop(snapshot)

    def _free(self, snapshot: Snapshot) -> None:
        self._windows.release(snapshot.window)
        if snapshot.slot is not None:
            self._free_slots.append(snapshot.slot)
