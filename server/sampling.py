"""The sampling options that the generating routes share."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt

from llama_wizard.generation import Json, Sampling
from llama_wizard.server import foreign_options
from llama_wizard.server.bodies import Body, note_ignored, one_or_many

DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI specifies
MOST_CHOICES = 128
UNLIMITED = -1  # as max_tokens


def _listed(value: object) -> object:
    """One string stands for a list of it, and clients send an empty string to mean none."""
    items = [value] if isinstance(value, str) else value
    return [item for item in items if item != ""] if isinstance(items, list) else items


Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64), BeforeValidator(_listed)]
Words = Annotated[list[Annotated[str, Field(max_length=100)]], Field(max_length=1024), BeforeValidator(_listed)]
FewTokens = Annotated[list[StrictInt], Field(max_length=256), one_or_many(lambda value: isinstance(value, int))]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_MOST_BIASES = 4096


def _few_biases(value: object) -> object:
    """pydantic's own limit applies only after it has validated every entry."""
    if isinstance(value, dict) and len(value) > _MOST_BIASES:
        raise ValueError(f"It may have at most {_MOST_BIASES} tokens")
    return value


class GenerationBody(Body):
    """A body that knows the options of other servers."""

    lacking: ClassVar = foreign_options.LACKING

    @classmethod
    def take_unknown(cls, name: str, given: Json) -> None:
        if name in foreign_options.HARMLESS:
            note_ignored(name)
        else:
            super().take_unknown(name, given)


class OllamaOptions(GenerationBody):
    """Ollama's `options`. Those that size its runner, such as `num_ctx`, have no effect: no prompt is ever cut."""

    num_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stops = Field([])

    def settings(self) -> Json:
        """Those that were given, as fields of `Sampling`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if (limit := given.pop("num_predict", None)) is not None:
            given["max_tokens"] = limit if limit > 0 else UNLIMITED
        if penalty := given.pop("repeat_penalty", None):
            given["repetition_penalty"] = penalty
        if given.get("seed") == -1:  # a random one
            del given["seed"]
        return given


def make_sampling(settings: Json) -> Sampling:
    """From fields of `Sampling`, in which `max_tokens` may be `UNLIMITED`."""
    return Sampling(**{name: value for name, value in settings.items() if (name, value) != ("max_tokens", UNLIMITED)})


def hints_in(settings: Json) -> frozenset[str]:
    """Clients of Ollama always send these, which not every remote server takes."""
    return frozenset(settings.keys() & {"top_k", "min_p", "repetition_penalty"})


class SamplingBody(GenerationBody):
    """Has the fields of `Sampling`, which checks their ranges."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: FewTokens = Field([])
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_few_biases)] = None
    bad_words: Words = Field([])
    seed: int | None = None
    stop: Stops = Field([])
    stop_token_ids: FewTokens = Field([])
    ignore_eos: bool = False
    beam_width: int | None = None
    length_penalty: float | None = None
    beam_search_diversity_rate: float | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    options: OllamaOptions | None = None

    @classmethod
    def translate(cls, given: Json) -> Json:
        for name in ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"):
            if name in given:
                given.setdefault("max_tokens", given.pop(name))
        if "repeat_penalty" in given and isinstance(options := given.get("options", {}), dict):
            given["options"] = options | {"repeat_penalty": given.pop("repeat_penalty")}
        return given

    def _from_options(self) -> Json:
        """What `options` sets and the body's own fields don't."""
        settings = self.options.settings() if self.options else {}
        return {name: value for name, value in settings.items() if name not in self.model_fields_set}

    @property
    def hints(self) -> frozenset[str]:
        return hints_in(self._from_options())

    def sampling(self, logprobs: int | None, **changes: Any) -> Sampling:
        given = {option.name: getattr(self, option.name) for option in fields(Sampling) if option.name != "logprobs"}
        return make_sampling(given | self._from_options() | changes | {"logprobs": logprobs})

    @property
    def completion_tokens(self) -> int:
        """`max_tokens` for a text completion, which has a short default."""
        default = max(DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0)
        limit: int = self._from_options().get("max_tokens", default)
        return limit if self.max_tokens is None else self.max_tokens
