"""The kinds of rotary position embedding, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the low frequencies, keeps the high ones, and blends those between."""

    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    """Frequencies between these two indices pass from unchanged to slowed."""

    first: float
    last: float


@dataclass(frozen=True)
class LongScaling:
    """A factor for each frequency: `short` for lengths within the original context, else `long`."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding, over the first `dimensions` of each head."""

    dimensions: int
    theta: float
    factor: float = 1.0  # slows every frequency, or those that `scaling` picks
    scaling: Llama3Scaling | YarnScaling | LongScaling | None = None
    magnitude: float = 1.0  # multiplies the cosines and sines
    turning: int | None = None  # if set, only this many of the highest frequencies turn, and the rest are zero


NO_ROPE = Rope(2, 1.0, turning=0)  # for layers that encode no position
