"""The bodies of Ollama's chat, generate and show."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from llama_wizard.generation import Json, Message, Request
from llama_wizard.server.bodies import MOST_MESSAGES, MOST_TOOLS, Body, Returned, unsupported
from llama_wizard.server.chats import earlier_call, ends_with_prefill, offered, thinking_options
from llama_wizard.server.openai.chat import FunctionTool
from llama_wizard.server.order import Order
from llama_wizard.server.sampling import GenerationBody, OllamaOptions, hints_in, make_sampling


class CalledFunction(Returned):
    """The name and arguments of an earlier call."""

    name: str
    arguments: Json = Field({})


class Call(Returned):
    """A tool call in the chat's history. Most clients drop its id."""

    id: str = ""
    function: CalledFunction


class ChatMessage(Returned):
    """One message of the chat."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: list[object] = Field([])
    tool_calls: list[Call] = Field([], max_length=MOST_TOOLS, fail_fast=True)  # each result searches them
    tool_name: str | None = None
    tool_call_id: str | None = None


def _as_chat(messages: Sequence[ChatMessage]) -> Iterator[Message]:
    """Gives each call an id, and each result that of the first unanswered call to its tool."""
    unanswered: dict[str, str] = {}  # tools' names, by the id of the call
    for place, message in enumerate(messages):
        if message.images:
            raise unsupported("images", "It reads only text.")
        if message.role == "tool":
            matches = (id for id, name in unanswered.items() if message.tool_name in (name, None, ""))
            id = message.tool_call_id if message.tool_call_id in unanswered else next(matches, None)
            unanswered.pop(id or "", None)
            yield Message("tool", message.content, tool_call_id=id or f"call_{place}", name=message.tool_name or None)
            continue
        calls = tuple(
            earlier_call(
                call.id or f"call_{place}_{number}",
                call.function.name,
                json.dumps(call.function.arguments, ensure_ascii=False),
            )
            for number, call in enumerate(message.tool_calls)
        )
        unanswered = {call.id: call.name for call in calls}
        yield Message(message.role, message.content, calls, reasoning=message.thinking)


class OllamaBody(GenerationBody):
    """The fields that chat and generate share."""

    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def request(self) -> Request | None:
        """None if it has no prompt, which is how Ollama's clients ask for a model to be loaded."""
        raise NotImplementedError

    def order(self) -> Order | None:
        if (request := self.request()) is None:
            return None
        settings = self.options.settings()
        sampling = make_sampling(settings | {"logprobs": self.top_logprobs if self.logprobs else None})
        schema = self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None
        return Order([replace(request, sampling=sampling, json_schema=schema)], self.stream, hints=hints_in(settings))


class ChatBody(OllamaBody):
    """Asks for the next message of a chat."""

    messages: list[ChatMessage] = Field([], max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field([], max_length=MOST_TOOLS, fail_fast=True)

    def request(self) -> Request | None:
        if not (chat := list(_as_chat(self.messages))):
            return None
        return Request(
            chat,
            tools=offered([tool.tool() for tool in self.tools]),
            template_options=thinking_options(self.think),
            continue_final_message=ends_with_prefill(chat),
        )


class GenerateBody(OllamaBody):
    """Asks for the answer to one prompt, which goes through the chat template unless it is `raw` or has a `suffix`."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False

    @classmethod
    def take_unknown(cls, name: str, given: Json) -> None:
        if name == "context" and given[name]:
            raise unsupported(name, "For a conversation, use /api/chat.")
        super().take_unknown(name, given)

    def request(self) -> Request | None:
        if not (self.prompt or self.suffix):
            return None
        if self.raw or self.suffix:
            if self.system:
                raise unsupported("system", "Beside raw or suffix, there is no template to put it in.")
            return Request(self.prompt, suffix=self.suffix)
        system = [Message("system", self.system)] if self.system else []
        return Request([*system, Message("user", self.prompt)], template_options=thinking_options(self.think))


class ShowBody(Body):
    """Names a model, in either field."""

    model: str | None = None
    name: str | None = None
