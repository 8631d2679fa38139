"""The parts of a chat that every API translates alike."""

from collections.abc import Collection, Sequence

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Tool, ToolCall
from llama_wizard.server.reading import without_lone_surrogates


def earlier_call(id: str, name: str, arguments: str) -> ToolCall:
    """A call in the chat's history. Its arguments are JSON inside JSON, with escapes of their own."""
    return ToolCall(id, name, without_lone_surrogates(arguments.encode()).decode())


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
