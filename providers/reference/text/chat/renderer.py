"""Hands messages and tools to a template in the shapes that it expects, and changes nothing else."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from llama_wizard.generation import Json, Message, Tool, ToolCall
from llama_wizard.providers.reference.text.calls.formats import NINE_CHARACTERS
from llama_wizard.providers.reference.text.chat.sandbox import Assignable, Sandbox


def tool_json(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def parsed_arguments(call: ToolCall) -> Json | str:
    """Another model's broken call is still part of the chat, so arguments that are no JSON object stay text."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments or "{}"), dict):
            return arguments
    return call.arguments


@dataclass(frozen=True)
class Renderer:
    """A template, and the ways in which it departs from the conventions of transformers."""

    sandbox: Sandbox
    special_tokens: Mapping[str, str]
    needs_tool_list: bool = False  # it loops over `tools` even when there are none
    needs_functions: bool = False  # it takes the tools as text in `functions`, and the date in `datetime`
    needs_text_arguments: bool = False
    needs_short_ids: bool = False  # Mistral's take only nine letters and digits

    def _call_id(self, given: str) -> str:
        if not self.needs_short_ids or re.fullmatch(NINE_CHARACTERS, given):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    def _call(self, call: ToolCall) -> Json:
        arguments = (call.arguments or "{}") if self.needs_text_arguments else parsed_arguments(call)
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._call_id(call.id), "type": "function", "function": function}

    def _turn(self, message: Message) -> Json:
        optional = {
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
            "name": message.name,
            # Each family reads the reasoning under one of these names.
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
        }
        given = {key: value for key, value in optional.items() if value}
        return Assignable(role=message.role, content=message.content, **given)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Json | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Raises RefusalError if the template does not take them."""
        listed = [tool_json(tool) for tool in tools]
        variables = {
            **(options or {}),
            **self.special_tokens,
            "messages": [self._turn(message) for message in messages],
            "tools": listed if listed or self.needs_tool_list else None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        if self.needs_functions:
            variables = {"functions": json.dumps(listed), "datetime": f"{date.today():%b %d %Y}"} | variables
        return self.sandbox.render(variables)
