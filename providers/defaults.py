"""A distribution's `defaults`: the system prompt and the sampling of requests that bring none."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, Config
from llama_wizard.providers.embeddings import Encoding
from llama_wizard.providers.protocol import Batching, Provider, ProviderInfo, Sink, Tokenizing

_Number = Annotated[float | None, OPTIONAL]
_Whole = Annotated[Annotated[int, WHOLE] | None, OPTIONAL]
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Defaults(Config):
    """The `defaults` section of a distribution. A request's own value comes first, and the model's comes last."""

    system: str | None = Field(None, description="The system prompt of a chat that has none.")
    temperature: _Number = None
    top_p: _Number = None
    top_k: _Whole = None
    min_p: _Number = None
    repetition_penalty: _Number = None
    presence_penalty: _Number = None
    frequency_penalty: _Number = None
    max_tokens: Annotated[Annotated[int, Field(ge=1), WHOLE] | None, OPTIONAL] = None
    seed: _Whole = None
    stop: Annotated[tuple[str, ...], _ONE_OR_MANY] = Field((), description="Strings that end an answer.")

    @model_validator(mode="after")
    def _is_in_range(self) -> Self:
        try:
            self.sampling()
        except OptionError as error:
            raise ValueError(str(error)) from None
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, write: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in write(self).items() if getattr(self, name) not in (None, ())}

    def sampling(self) -> Sampling:
        return Sampling(**{name: value for name, value in self if name != "system"})

    def apply(self, request: Request) -> Request:
        own, defaults = request.sampling, self.sampling()
        if defaults.max_tokens and (own.min_tokens or 0) > defaults.max_tokens:
            defaults = replace(defaults, max_tokens=own.min_tokens)
        # A beam search draws no tokens, so only its length can take a default.
        sampling = own.over(Sampling(max_tokens=defaults.max_tokens) if own.searches_beams else defaults)
        if not own.stop and not own.searches_beams:
            sampling = replace(sampling, stop=self.stop)
        prompt = request.prompt
        chat = [] if isinstance(prompt, str) else [each for each in prompt if isinstance(each, Message)]
        if self.system and chat and all(message.role != "system" for message in chat):
            prompt = [Message("system", self.system), *chat]
        return replace(request, prompt=prompt, sampling=sampling)


class _WithDefaults:
    """A provider that applies the defaults to each request. It can tokenize and batch if the one inside can."""

    def __init__(self, provider: Provider, defaults: Defaults) -> None:
        self._provider = provider
        self._defaults = defaults
        if isinstance(provider, Tokenizing):
            tokenizer = provider

            def tokenize(request: Request, add_special_tokens: bool = True) -> list[int]:
                return tokenizer.tokenize(defaults.apply(request), add_special_tokens)

            self.tokenize = tokenize
            self.detokenize = provider.detokenize
        if isinstance(provider, Encoding):
            self.embed = provider.embed
            self.rerank = provider.rerank
        if isinstance(provider, Batching):
            self.occupancy = provider.occupancy

    @property
    def info(self) -> ProviderInfo:
        return self._provider.info

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        return self._provider.submit(self._defaults.apply(request), sink)

    def fault(self) -> str | None:
        return self._provider.fault()

    def close(self) -> None:
        self._provider.close()


def with_defaults(provider: Provider, defaults: Defaults | None) -> Provider:
    return _WithDefaults(provider, defaults) if defaults else provider
