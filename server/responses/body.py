"""The body of a request for a response."""

from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Message, Request
from llama_wizard.server.bodies import MOST_MESSAGES, MOST_TOOLS, Body, Returned, text_as, text_part, unsupported
from llama_wizard.server.chats import earlier_call, offered, thinking_options
from llama_wizard.server.order import Order
from llama_wizard.server.responses.tools import Offer, ToolEntry, as_arguments, flat_name, offers_in
from llama_wizard.server.sampling import SamplingBody

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_STATELESS = "It stores nothing, so send the whole conversation in input."


class Part(Returned):
    """One piece of an item's content."""

    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (*_TEXT_PARTS, None):
            raise ValueError(f"This server reads only text, and no {data['type']}")
        return data


Parts = Annotated[list[Part], Field(fail_fast=True), text_as(text_part)]


def _text_of(parts: list[Part]) -> str:
    return "\n".join(part.text for part in parts)


class Item(Returned):
    """One entry of `input`: a message, reasoning, a tool call or its result."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field([])
    summary: Parts = Field([])
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: str = "{}"
    input: str = ""
    output: Parts = Field([])
    tools: list[ToolEntry] = Field([], max_length=MOST_TOOLS, fail_fast=True)

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.type not in ("message", "reasoning", "additional_tools", *_CALLS, *_RESULTS):
            raise ValueError(f"This server reads no {self.type} item. {_STATELESS.removesuffix('.')}")
        if self.type == "message" and not self.role:
            raise ValueError("A message needs a role")
        if self.type in (*_CALLS, *_RESULTS) and not self.call_id:
            raise ValueError(f"A {self.type} needs call_id")
        return self

    def message(self) -> Message:
        if self.type == "reasoning":
            return Message("assistant", "", reasoning=_text_of(self.content or self.summary))
        if self.type in _CALLS:
            arguments = self.arguments if self.type == "function_call" else as_arguments(self.input)
            call = earlier_call(self.call_id, flat_name(self.namespace, self.name), arguments)
            return Message("assistant", "", (call,))
        if self.type in _RESULTS:
            return Message("tool", _text_of(self.output), tool_call_id=self.call_id)
        return Message("system" if self.role == "developer" else str(self.role), _text_of(self.content))


def _as_turn(run: list[Message]) -> Message:
    """The API lists an answer's reasoning, its text and each of its calls apart. A chat has them in one message."""
    return Message(
        "assistant",
        "\n\n".join(each.content for each in run if each.content),
        tuple(call for each in run for call in each.tool_calls),
        reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
    )


class TextFormat(Body):
    """Whether the answer is free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    rules: Json | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False  # a schema is enforced either way

    def json_schema(self) -> Json | None:
        if self.type == "json_schema" and self.rules is None:
            raise OptionError("text", "The format json_schema needs a schema.", "Add it.")
        return {"json_schema": self.rules, "json_object": {"type": "object"}}.get(self.type)


class TextOptions(Body):
    """The shape of the answer's text."""

    format: TextFormat = Field(default_factory=TextFormat)


class Reasoning(Body):
    """How much the model should think."""

    effort: str | None = None


class ToolChoice(Body):
    """`tool_choice`, given as a word, as one tool, or as a list of allowed tools."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["none", "auto", "required"] = "required"
    tools: list["ToolChoice"] | None = Field(None, max_length=MOST_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, data: Any) -> Any:
        return {"type": "allowed_tools", "mode": data} if isinstance(data, str) else data

    def names(self) -> list[str] | None:
        """None allows all."""
        named = self.tools if self.type == "allowed_tools" else [self]
        return None if named is None else [flat_name(each.namespace, each.name) for each in named]


class ResponseBody(SamplingBody):
    """Asks for the next items of a conversation."""

    lacking: ClassVar = {**SamplingBody.lacking, "background": [False], "prompt": [""], "top_logprobs": [0]}
    model: str | None = None
    stream: bool = False
    instructions: str = ""
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True),
        text_as(lambda text: {"role": "user", "content": text}),
    ]
    tools: list[ToolEntry] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(type="allowed_tools", mode="auto"))
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    chat_template_kwargs: Json = Field({})
    include: list[str] = Field([], fail_fast=True)
    n: Literal[1] = 1

    @classmethod
    def take_unknown(cls, name: str, given: Json) -> None:
        if name in ("previous_response_id", "conversation") and given[name]:
            raise unsupported(name, _STATELESS)
        if name == "response_format":
            raise unsupported(name, "On this route it is text.format.")
        super().take_unknown(name, given)

    @cached_property
    def offers(self) -> list[Offer]:
        added = [entry for item in self.input if item.type == "additional_tools" for entry in item.tools]
        return offers_in(self.tools + added)

    def _messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = (item.message() for item in self.input if item.type != "additional_tools")
        for is_answer, group in groupby(items, lambda message: message.role == "assistant"):
            run = list(group)
            messages += [_as_turn(run)] if is_answer else run
        return messages

    def order(self) -> Order:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For logprobs, use /v1/chat/completions.")
        choice = self.tool_choice
        tools = offered([offer.tool for offer in self.offers], choice.names())
        request = Request(
            self._messages(),
            self.sampling(logprobs=None),
            json_schema=self.text.format.json_schema(),
            tools=[] if choice.mode == "none" else tools,
            tool_choice="required" if choice.mode == "required" else "auto",
            parallel_tool_calls=self.parallel_tool_calls and choice.type == "allowed_tools",
            template_options=thinking_options(self.reasoning.effort) | self.chat_template_kwargs,
        )
        return Order([request], self.stream, hints=self.hints)
