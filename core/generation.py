"""What is asked of a provider and what it answers, as plain data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, Literal

from llama_wizard.errors import OptionError

Json = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Tool:
    """A function that the model may ask the caller to run."""

    name: str
    description: str = ""
    parameters: Json | None = None  # a JSON Schema; None if it takes no arguments
    strict: bool = False  # hold the arguments to the schema even when the call is the model's choice
    grammar: str | None = None  # in Lark: the tool's one argument, the string `input`, is held to it


@dataclass(frozen=True)
class ToolCall:
    """The model's request to run a tool. A message of role "tool" gives the result, under the same id."""

    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Message:
    """One turn of a chat, by the role "system", "user", "assistant" or "tool"."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a message of role "tool" answers
    name: str | None = None
    reasoning: str = ""


_LIMITS: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value >= 0, "0 or more"),
    "top_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_p_decay": (lambda value: 0 < value <= 1, "above 0, and at most 1"),
    "top_p_min": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_k": (lambda value: value >= -1, "a count of tokens, or 0 for all"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0.01 <= value <= 100, "from 0.01 to 100"),
    "presence_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda value: abs(value) <= 2, "from -2 to 2"),
    "max_tokens": (lambda value: value >= 0, "0 or more"),
    "min_tokens": (lambda value: value >= 0, "0 or more"),
    "logprobs": (lambda value: 0 <= value <= 20, "from 0 to 20"),
    "beam_width": (lambda value: 1 <= value <= 64, "from 1 to 64"),
    "length_penalty": (lambda value: abs(value) <= 10, "from -10 to 10"),
    "beam_search_diversity_rate": (lambda value: abs(value) <= 100, "from -100 to 100"),
}
_WHOLE_NUMBERS = ("top_k", "seed", "max_tokens", "min_tokens", "logprobs", "beam_width")
TOKEN_ID_OPTIONS = ("top_p_reset_ids", "stop_token_ids", "logit_bias")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How each token is chosen, and when the answer ends.

    A field left as None takes the model's default. The server takes each field under the same name.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_p_decay: float | None = None  # multiplies top_p after each token,
    top_p_min: float | None = None  # down to this,
    top_p_reset_ids: tuple[int, ...] = ()  # until one of these tokens restores it
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    bad_words: tuple[str, ...] = ()
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    beam_width: int | None = None
    length_penalty: float | None = None
    beam_search_diversity_rate: float | None = None

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and not (abs(value) < math.inf and is_valid(value)):
                raise OptionError(name, f"{name} is {value}.", f"It must be {expected}.")
        for name in _WHOLE_NUMBERS:
            if (value := getattr(self, name)) is not None and not isinstance(value, Integral):
                raise OptionError(name, f"{name} is {value!r}.", "It must be a whole number.")
        for name in ("stop", "bad_words", "stop_token_ids", "top_p_reset_ids"):
            # A lone string would otherwise count as each of its letters.
            value = getattr(self, name)
            object.__setattr__(self, name, items := (value,) if isinstance(value, str | int) else tuple(value))
            if "" in items:
                raise OptionError(name, f"{name} holds an empty string.", "Remove it.")
        for token, bias in (self.logit_bias or {}).items():
            if not abs(bias) <= 100:
                raise OptionError("logit_bias", f"logit_bias gives {token} {bias}.", "It must be from -100 to 100.")
        if self.min_tokens and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            problem = f"min_tokens is {self.min_tokens}, but the answer may have only {self.max_tokens} tokens."
            raise OptionError("min_tokens", problem, "Lower it, or raise max_tokens.")

    @property
    def searches_beams(self) -> bool:
        return (self.beam_width or 1) > 1

    def over(self, defaults: "Sampling") -> "Sampling":
        unset = [option.name for option in fields(self) if getattr(self, option.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True)
class Request:
    """One answer asked of a provider. The prompt is text to continue, token ids to continue, or a chat to answer."""

    prompt: str | Sequence[int] | Sequence[Message]
    sampling: Sampling = Sampling()
    echo: bool = False  # start the output with the prompt
    json_schema: Json | None = None  # the answer is JSON that fits it
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    template_options: Json = field(default_factory=dict)  # variables for the chat template, such as enable_thinking
    continue_final_message: bool = False  # extend the chat's last message, instead of starting a new turn
    suffix: str = ""  # with a text prompt: what follows the answer, which then fills in the middle


@dataclass(frozen=True)
class TokenScore:
    """A token with its log-probability, and the likeliest tokens at its position."""

    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    alternatives: tuple["TokenScore", ...] = ()
    raw: bytes | None = None  # its bytes, if they are not whole characters
    hidden: bool = False  # it adds nothing to the text, as an end token doesn't


@dataclass(frozen=True)
class Usage:
    """How many tokens a request read and wrote."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # prompt tokens that were found in the prefix cache
    reasoning_tokens: int = 0  # counted in completion_tokens too


@dataclass(frozen=True)
class Chunk:
    """The next piece of an answer. Only the last has `finish_reason` and `usage`."""

    text: str
    scores: tuple[TokenScore, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each is whole
    token_count: int = 0  # how many tokens were generated for this piece, if that is known
    cumulative_logprob: float | None = None  # of all generated tokens; in the last piece, with logprobs or beams
    runners_up: tuple["Chunk", ...] = ()  # a beam search's other answers, each whole and the best first
    stop_string: str | None = None  # in the last piece: the one of `Sampling.stop` that ended the answer, if known
