"""All that the engine knows of a loaded model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt

from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.model.batch import Batch, Draw, Score
from llama_wizard.schemes import CacheFormat
from llama_wizard.state import StateSpec

Logits = npt.NDArray[np.float32]
# Gives a row of logits for each output row, valid until the next call. Raises MemoryError if the device runs out.
Forward = Callable[[Batch], Logits]
# The same pass, with the tokens drawn on the device: one for each output row, or -1 if its logits aren't finite.
# It reads the draws only once the pass is launched, so making them costs no time of the device's.
# It calls its third argument once, when the device has all its work and before waiting for it.
Sample = Callable[[Batch, Iterable[Draw], Callable[[], None]], list[int]]
# The scores that the draws of the latest `Sample` pass asked for, by output row.
FetchScores = Callable[[], dict[int, Score]]
# Copies the logits of some output rows of the latest `Sample` pass from the device, in the order asked for.
FetchLogits = Callable[[list[int]], Logits]
# Does what it can for a batch while the pass before it runs, and gives what launches it without waiting.
# Only the launch reads the batch's tokens, and after it the earlier pass's logits can't be fetched.
# `Forward` or `Sample` of that batch then takes the result, and does not run it again.
Prepare = Callable[[Batch], Callable[[], None]]


def do_nothing() -> None:
    """For a caller of `Sample` that has no other work."""


class Cache(Protocol):
    """The storage behind the block and slot numbers that the scheduler hands out."""

    @property
    def format(self) -> CacheFormat: ...

    # Each of these is called only if the model has that kind of state.

    def copy_block(self, source: int, target: int) -> None:
        """Copies a block of every full-attention layer."""

    def copy_window_block(self, source: int, target: int) -> None:
        """Copies a block of every sliding-window layer."""

    def copy_slot(self, source: int, target: int) -> None:
        """Copies a slot of every recurrent layer."""


@dataclass(frozen=True, kw_only=True)
class Runnable:
    """A loaded model that can run batches."""

    spec: ModelSpec
    cache: Cache
    forward: Forward
    sample: Sample | None = None  # only where the logits would otherwise be copied from a card
    fetch_logits: FetchLogits | None = None  # without it, one request that needs logits takes all rows off the card
    fetch_scores: FetchScores | None = None  # without it, log-probabilities need the logits
    prepare: Prepare | None = None  # without it, the device waits while a step is postprocessed and the next scheduled
    weights_bytes: int
    state: StateSpec = field(default_factory=StateSpec)
