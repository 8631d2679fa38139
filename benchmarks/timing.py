"""From the moments at which tokens arrived to rates, in the same way for every engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]  # one for each step; the first holds one token, and later ones may hold several
    tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    def decoded_by(self, moment: float) -> float:
        return float(np.interp(moment, self.arrivals, np.linspace(0, self.tokens - 1, len(self.arrivals))))


def decode_rate(streams: Sequence[Stream]) -> float:
    """Tokens a second while every stream is decoding, which leaves out all prefill and the ragged end."""
    start = max(stream.arrivals[0] for stream in streams)
    end = min(stream.arrivals[-1] for stream in streams)
    if end <= start:
        raise ValueError("the streams never decoded at the same time")
    return sum(stream.decoded_by(end) - stream.decoded_by(start) for stream in streams) / (end - start)
