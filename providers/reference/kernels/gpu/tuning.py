"""Times a product's tiles on the card, and remembers their order for the next start."""

import ast
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

import triton

from llama_wizard import __version__, files
from llama_wizard.errors import UserError
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile

VERSION = 1


class Tuner:
    """The timings of tiles on one kind of card."""

    def __init__(self, card: Card) -> None:
        self._card = card
        identity = repr((card.gpu.name, card.gpu.capability, card.processors, triton.__version__, __version__))
        self.path = files.home() / "tuning" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        self._seconds: dict[str, float] = {}
        self._changed = False
        # A damaged file costs only the time to measure again.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(self.path.read_bytes())
            if stored["version"] == VERSION:
                self._seconds = {key: float(seconds) for key, seconds in stored["seconds"].items()}

    def _measure(self, tile: Tile, launch: Callable[[Tile], object]) -> float:
        return self._card.seconds(lambda: launch(tile))

    def ranked(self, product: str, tiles: list[Tile], launch: Callable[[Tile], object]) -> list[Tile]:
        """Fastest first. One that can't run comes last, and is tried again at the next start."""

        def seconds(tile: Tile) -> float:
            key = f"{product} {tuple(tile)}"
            if key not in self._seconds:
                with suppress(Exception):  # Triton has many ways to refuse a tile
                    self._seconds[key] = self._measure(tile, launch)
                    self._changed = True
            return self._seconds.get(key, float("inf"))

        return sorted(tiles, key=seconds) if len(tiles) > 1 else tiles

    def against_library(self) -> dict[str, float]:
        """For each product that torch's own has competed for, our best tile's time over the library's."""
        best: dict[bool, dict[str, float]] = {True: {}, False: {}}
        for key, seconds in self._seconds.items():
            product, _, fields = key.rpartition(" (")
            times = best[Tile(*ast.literal_eval(f"({fields}")).library]
            times[product] = min(seconds, times.get(product, seconds))
        return {product: best[False][product] / best[True][product] for product in best[True] if product in best[False]}

    def save(self, warn: Callable[[str], None]) -> None:
        if not self._changed:
            return
        self._changed = False
        try:
            with files.replacing(self.path) as file:
                stored = {"version": VERSION, "card": self._card.gpu.name, "seconds": self._seconds}
                file.write(json.dumps(stored, indent=1).encode())
        except (OSError, UserError):
            warn(f"Can't write to {self.path.parent}, so every start tunes the GPU's kernels again.")
