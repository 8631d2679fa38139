"""The parts of a chat that every API translates alike."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from llama_wizard.errors import OptionError, UserError
from llama_wizard.generation import Json, Message, Tool, ToolCall
from llama_wizard.server.failures import ApiError
from llama_wizard.server.reading import parse_json, without_lone_surrogates


def earlier_call(id: str, name: str, arguments: str) -> ToolCall:
    """A call in the chat's history. Its arguments are JSON inside JSON, with escapes of their own."""
    return ToolCall(id, name, without_lone_surrogates(arguments.encode()).decode())


def arguments_of(call: ToolCall) -> Json:
    """For the APIs that give a call's arguments as an object. Only a remote server can send broken ones."""
    with suppress(ApiError, UnicodeError):
        if isinstance(arguments := parse_json(call.arguments or "{}"), dict):
            return arguments
    raise UserError(f"The model called {call.name} with arguments that are not a JSON object.", "Try again.")


def ends_with_prefill(chat: Sequence[Message]) -> bool:
    """In Anthropic's and Ollama's APIs, an assistant's text at the end of a chat is the start of the answer."""
    return bool(chat) and chat[-1].role == "assistant" and not chat[-1].tool_calls


def offered(tools: Sequence[Tool], allowed: Collection[str] | None = None) -> list[Tool]:
    """The tools to show the model, which are only those that it may call. None allows all."""
    names = {tool.name for tool in tools}
    if len(names) < len(tools):
        raise OptionError("tools", "Two tools have the same name.", "Rename one.")
    for name in allowed or ():
        if name not in names:
            raise OptionError("tool_choice", f"tool_choice names {name}, which is not in tools.", "Add it there.")
    return [tool for tool in tools if allowed is None or tool.name in allowed]


def thinking_options(think: bool | str | None) -> Json:
    """The template's variables for a switch or a level of effort."""
    if think is None:
        return {}
    if isinstance(think, bool) or think == "none":
        return {"enable_thinking": think is True}
    return {"reasoning_effort": think}
