"""What is asked of a provider and what it answers, as plain data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Literal

from llama_wizard.errors import BadInputError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Message:
    role: str
    content: str


_LIMITS: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value >= 0, "0 or more"),
    "top_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_k": (lambda value: value >= -1, "a count of tokens, or 0 for all"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0.01 <= value <= 100, "from 0.01 to 100"),
    "presence_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
    "max_tokens": (lambda value: value >= 0, "0 or more"),
    "logprobs": (lambda value: 0 <= value <= 20, "from 0 to 20"),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A field left as None takes the model's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, with this many alternatives

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and not (abs(value) < math.inf and is_valid(value)):
                raise BadInputError(f"{name} is {value}.", f"It must be {expected}.")
        for name in ("top_k", "seed", "max_tokens", "logprobs"):
            if not isinstance(getattr(self, name), Integral | None):
                raise BadInputError(f"{name} is {getattr(self, name)!r}.", "It must be a whole number.")
        # A lone string would otherwise stop at each of its letters.
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if "" in self.stop:
            raise BadInputError("stop holds an empty string.", "Remove it.")

    def over(self, defaults: "Sampling") -> "Sampling":
        unset = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True)
class Request:
    """The prompt is text to continue, token ids to continue, or a chat to answer."""

    prompt: str | Sequence[int] | Sequence[Message]
    sampling: Sampling = Sampling()
    echo: bool = False  # start the output with the prompt


@dataclass(frozen=True)
class TokenScore:
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    alternatives: tuple["TokenScore", ...] = ()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True)
class Chunk:
    """The next piece of an answer. Only the last has `finish_reason` and `usage`."""

    text: str
    scores: tuple[TokenScore, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
