"""The bodies of OpenAI's completion requests. An option that we can't honour is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from llama_wizard.generation import Message, Request, Sampling

DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI specifies
MOST_PROMPTS = 256

# Options that we lack, with the values at which they ask for nothing.
_HARMLESS: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
}

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_options(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None and value not in _HARMLESS.get(key, [])}


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    user: str | None = None  # labels that don't affect the answer
    metadata: dict[str, str] | None = None

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            max_tokens=max_tokens,
            logprobs=logprobs,
        )


class CompletionBody(GenerationBody):
    prompt: StrictStr | TokenIds | Annotated[list[StrictStr | TokenIds], Field(max_length=MOST_PROMPTS, fail_fast=True)]
    echo: bool = False
    logprobs: int | None = None

    def requests(self) -> list[Request]:
        max_tokens = DEFAULT_COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        return [Request(prompt, self.sampling(max_tokens, self.logprobs), self.echo) for prompt in prompts]


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    # Clients send back what they were given.
    annotations: Annotated[list[object], Field(max_length=0)] = []
    tool_calls: Annotated[list[object], Field(max_length=0)] = []

    def message(self) -> Message:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return Message("system" if self.role == "developer" else self.role, text)


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def requests(self) -> list[Request]:
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        sampling = self.sampling(max_tokens, self.top_logprobs if self.logprobs else None)
        return [Request([message.message() for message in self.messages], sampling)]
