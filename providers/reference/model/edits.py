"""A request's changes to one row of logits, as data, so that a card can make them where the row is."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Tokens = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float32]
Amounts = tuple[Tokens, Floats]  # distinct tokens, and what is added to the logit of each


@dataclass(slots=True)
class Edits:
    """They are made in the order of these fields, which is transformers' order. None changes nothing."""

    allowed: npt.NDArray[np.bool_] | None = None  # every other token gets minus infinity
    biases: Amounts | None = None
    seen: Tokens | None = None  # distinct. A logit above 0 is divided by `repetition`, and another multiplied.
    repetition: float = 1
    penalties: Amounts | None = None
    forbidden: Tokens | None = None

    def applied_to(self, logits: Floats) -> Floats:
        """A changed copy."""
        logits = logits.copy() if self.allowed is None else np.where(self.allowed, logits, np.float32(-np.inf))
        if self.biases:
            logits[self.biases[0]] += self.biases[1]
        if self.seen is not None:
            values = logits[self.seen]
            logits[self.seen] = np.where(values > 0, values / self.repetition, values * self.repetition)
        if self.penalties:
            logits[self.penalties[0]] += self.penalties[1]
        if self.forbidden is not None:
            logits[self.forbidden] = -np.inf
        return logits
