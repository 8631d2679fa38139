"""The body of OpenAI's text completions."""

from typing import Annotated, ClassVar

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from llama_wizard.generation import Request
from llama_wizard.server.bodies import one_or_many
from llama_wizard.server.openai.options import OpenAiBody
from llama_wizard.server.order import MOST_ANSWERS, Order
from llama_wizard.server.sampling import MOST_CHOICES, TokenIds


def _is_one_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and not (value and isinstance(value[0], str | list)))


def _text_or_ids(value: object, as_ids: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, str) else as_ids(value)


class CompletionBody(OpenAiBody):
    """Asks for the continuations of one or more prompts."""

    lacking: ClassVar = {**OpenAiBody.lacking, "tools": [[]], "messages": [[]]}
    prompt: Annotated[
        list[Annotated[TokenIds, WrapValidator(_text_or_ids)]],
        Field(max_length=MOST_ANSWERS, fail_fast=True),
        one_or_many(_is_one_prompt),
    ]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = Field(None, ge=1, le=MOST_CHOICES)

    def order(self) -> Order:
        sampling = self.sampling(self.logprobs, max_tokens=self.completion_tokens)
        schema = self.response_format.rules()
        prompts = [Request(prompt, sampling, self.echo, schema, suffix=self.suffix) for prompt in self.prompt]
        return Order(prompts, self.stream, self.n, self.best_of, self.hints)
