"""The options that every generating route shares, and the body of OpenAI's text completions."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt, ValidatorFunctionWrapHandler, WrapValidator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Request, Sampling
from llama_wizard.server.order import MOST_ANSWERS, Order
from llama_wizard.server.reading import Body, one_or_many

DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI specifies
MOST_CHOICES = 128

_IS_TEXT = one_or_many(lambda value: isinstance(value, str))
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=16), _IS_TEXT]
Words = Annotated[list[Annotated[str, Field(min_length=1, max_length=100)]], Field(max_length=1024), _IS_TEXT]
FewTokens = Annotated[list[StrictInt], Field(max_length=256), one_or_many(lambda value: isinstance(value, int))]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class SamplingBody(Body):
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
    logit_bias: Annotated[dict[int, float], Field(max_length=4096)] | None = None
    bad_words: Words = Field([])
    seed: int | None = None
    stop: Stops = Field([])
    stop_token_ids: FewTokens = Field([])
    ignore_eos: bool = False
    beam_width: int | None = None
    length_penalty: float | None = None
    beam_search_diversity_rate: float | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)

    def sampling(self, logprobs: int | None, **changes: Any) -> Sampling:
        given = {option.name: getattr(self, option.name) for option in fields(Sampling) if option.name != "logprobs"}
        return Sampling(**given | changes, logprobs=logprobs)

    @property
    def completion_tokens(self) -> int:
        return max(DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0) if self.max_tokens is None else self.max_tokens


class StreamOptions(Body):
    harmless: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    rules: Json = Field({}, alias="schema")
    strict: bool = False  # a schema is enforced either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def rules(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            problem = "response_format has only one of the type json_schema and the field json_schema."
            raise OptionError("response_format", problem, "Give both or neither.")
        if self.json_schema:
            return self.json_schema.rules
        return {"type": "object"} if self.type == "json_object" else None


class OpenAiBody(SamplingBody):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    # Labels that don't affect the answer.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: Json | None = None


def _is_one_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and not (value and isinstance(value[0], str | list)))


def _text_or_ids(value: object, as_ids: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, str) else as_ids(value)


class CompletionBody(OpenAiBody):
    harmless: ClassVar = {"suffix": [""]}
    prompt: Annotated[
        list[Annotated[TokenIds, WrapValidator(_text_or_ids)]],
        Field(max_length=MOST_ANSWERS, fail_fast=True),
        one_or_many(_is_one_prompt),
    ]
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = Field(None, ge=1, le=MOST_CHOICES)

    def order(self) -> Order:
        sampling, schema = self.sampling(self.logprobs, max_tokens=self.completion_tokens), self.response_format.rules()
        prompts = [Request(prompt, sampling, self.echo, schema) for prompt in self.prompt]
        return Order(prompts, self.stream, self.n, self.best_of)
