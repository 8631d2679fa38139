"""The body of a request for a message, or for a count of its tokens."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from llama_wizard.generation import Json, Message, Request, Tool
from llama_wizard.server.bodies import MOST_MESSAGES, MOST_TOOLS, TOOL_NAME, Body, Returned, text_as, text_part
from llama_wizard.server.chats import earlier_call, ends_with_prefill, offered, thinking_options
from llama_wizard.server.order import THINKING_HINT, Order
from llama_wizard.server.sampling import SamplingBody

# Claude Code starts its system prompt with a line that differs in each request, which would defeat prefix reuse.
_BILLING_HEADER = "x-anthropic-billing-header"
_TEXTS = ("text", "document", "tool_reference")
_BLOCKS_BY_ROLE = {
    "system": _TEXTS,
    "user": (*_TEXTS, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Source(Returned):
    """Where a document's or an image's content is."""

    type: str
    data: str = ""


class Block(Returned):
    """One block of content, with the fields of every type that we read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    content: Annotated[list["Block"], Field(fail_fast=True), text_as(text_part)] = Field([])
    is_error: bool = False
    tool_name: str = ""
    title: str = ""
    source: Source | None = None

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        _check_types(self.content, _TEXTS)
        if self.type == "document" and not (self.source and self.source.type == "text"):
            raise ValueError("This server reads a document only if its source is text")
        return self

    def as_text(self) -> str:
        if self.type == "document" and self.source:
            return f"{self.title}\n{self.source.data}" if self.title else self.source.data
        return self.tool_name if self.type == "tool_reference" else self.text

    def result(self) -> Message:
        text = _text_of(self.content)
        return Message("tool", f"Error: {text}" if self.is_error else text, tool_call_id=self.tool_use_id)


Blocks = Annotated[list[Block], Field(fail_fast=True), text_as(text_part)]


def _check_types(blocks: list[Block], allowed: tuple[str, ...]) -> None:
    for block in blocks:
        if block.type not in allowed:
            raise ValueError(f"This server reads no {block.type} block here, only {', '.join(allowed)}")


def _text_of(blocks: list[Block]) -> str:
    return "\n".join(block.as_text() for block in blocks if block.type in _TEXTS)


def _system_texts(blocks: list[Block]) -> Iterator[str]:
    for text in map(Block.as_text, blocks):
        if not text.startswith(_BILLING_HEADER):
            yield text
        elif rest := text.partition("\n")[2].lstrip("\r\n"):
            yield rest


class Turn(Returned):
    """One entry of `messages`."""

    role: Literal["system", "user", "assistant"]
    content: Blocks

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        _check_types(self.content, _BLOCKS_BY_ROLE[self.role])
        return self

    def messages(self) -> Iterator[Message]:
        """A user's turn also holds the results of tools, which a chat has as messages of their own."""
        if self.role == "assistant":
            uses = (block for block in self.content if block.type == "tool_use")
            calls = tuple(earlier_call(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses)
            reasoning = "\n".join(block.thinking for block in self.content if block.type == "thinking")
            yield Message(self.role, _text_of(self.content), calls, reasoning=reasoning)
            return
        for are_results, group in groupby(self.content, lambda block: block.type == "tool_result"):
            blocks = list(group)
            yield from map(Block.result, blocks) if are_results else [Message(self.role, _text_of(blocks))]


class ToolEntry(Body):
    """An entry of `tools`. Anthropic's own tools have other types, and no schema that a model could be shown."""

    type: Literal["custom"] = "custom"
    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoice(Body):
    """Whether the model may call tools, must call any, or must call the one that is named."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    """Whether the model thinks. Every type but `disabled` turns that on."""

    type: str


class OutputFormat(Body):
    """The schema that the answer must fit."""

    type: Literal["json_schema"]
    rules: Json = Field(alias="schema")


class OutputConfig(Body):
    """The answer's format, and the effort to spend on thinking."""

    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody):
    """Asks for the next message of a chat."""

    lacking: ClassVar = {**SamplingBody.lacking, "mcp_servers": [[]], "container": [""], "response_format": [""]}
    model: str | None = None
    stream: bool = False
    system: Blocks = Field([])
    messages: list[Turn] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[ToolEntry] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # where the format was during its beta
    n: Literal[1] = 1

    @classmethod
    def translate(cls, given: Json) -> Json:
        if "stop_sequences" in given:
            given["stop"] = given.pop("stop_sequences")
        return super().translate(given)

    @model_validator(mode="after")
    def _system_is_text(self) -> Self:
        _check_types(self.system, _TEXTS)
        return self

    def _chat(self) -> list[Message]:
        system = "\n".join(_system_texts(self.system))
        messages = [message for turn in self.messages for message in turn.messages()]
        return [Message("system", system), *messages] if system else messages

    def request(self) -> Request:
        chat = self._chat()
        choice = self.tool_choice
        tools = [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        thinks = bool(self.thinking and self.thinking.type != "disabled")
        shape = self.output_config.format or self.output_format
        return Request(
            chat,
            self.sampling(logprobs=None),
            json_schema=shape.rules if shape else None,
            tools=[] if choice.type == "none" else offered(tools, [choice.name] if choice.type == "tool" else None),
            tool_choice="required" if choice.type in ("any", "tool") else "auto",
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            template_options=thinking_options(thinks and (self.output_config.effort or True)),
            continue_final_message=ends_with_prefill(chat),
        )

    def order(self) -> Order:
        # In this API thinking is off unless it is asked for, but a model that always thinks should still answer.
        return Order([self.request()], self.stream, hints=self.hints if self.thinking else self.hints | {THINKING_HINT})
