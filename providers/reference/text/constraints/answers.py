"""The grammar of a whole answer: its reasoning, then content or tool calls."""

from collections.abc import Mapping

from llama_wizard.generation import Request, Tool
from llama_wizard.providers.reference.text.calls.formats import JSON_HEAD, ToolFormat
from llama_wizard.providers.reference.text.calls.patterns import fill
from llama_wizard.providers.reference.text.calls.reading import Calling
from llama_wizard.providers.reference.text.constraints.arguments import ArgumentsGrammar
from llama_wizard.providers.reference.text.constraints.free_input import input_arguments
from llama_wizard.providers.reference.text.constraints.lark import ANY_TEXT, SOME_SPACE, Lark, either
from llama_wizard.providers.reference.text.constraints.narrowing import arguments_schema, narrowed
from llama_wizard.providers.reference.text.reasoning import Channels, Thinking


def _any_spelling(lark: Lark, format: ToolFormat, patterns: tuple[str, ...], name: str) -> str:
    """A model that was taught to give its calls ids would be thrown off by having to leave them out."""
    spellings = [
        f" /{format.id_pattern}/ ".join(lark.literal(fill(part, name=name)) for part in pattern.split("$id"))
        for pattern in patterns
    ]
    return either(spelling or '""' for spelling in spellings)


def _call(lark: Lark, format: ToolFormat, tool: Tool, is_forced: bool) -> str:
    schema = narrowed(arguments_schema(tool)) if tool.strict or is_forced else {"type": "object"}
    tail = _any_spelling(lark, format, format.tails, tool.name)
    if tool.grammar:
        arguments: str | None = input_arguments(lark, tool.grammar, format.notation)
    else:
        arguments = ArgumentsGrammar(lark, schema).write(format.notation)
    if arguments:
        return lark.rule(f"{_any_spelling(lark, format, format.heads, tool.name)} {arguments} {tail}")
    return lark.rule(f'{lark.literal(fill(JSON_HEAD, name=tool.name))} {lark.json(schema)} "}}" {tail}')


def _calls(lark: Lark, request: Request, calling: Calling) -> str:
    """All that follows the format's opener."""
    format = calling.format
    call = lark.rule(either(_call(lark, format, tool, request.tool_choice == "required") for tool in request.tools))
    more = f"({lark.spaced(format.between)} {call})*" if calling.parallel and format.between is not None else ""
    gap = "" if format.lead[:1].isspace() else '" "?'
    return lark.rule(f"{gap} {lark.spaced(format.lead)} {call} {more} {lark.spaced(format.end)}")


def _calls_in_channels(lark: Lark, request: Request, format: ToolFormat, channels: Channels) -> str:
    """One message, whose header names the tool."""
    options = []
    for tool in request.tools:
        call = _call(lark, format, tool, request.tool_choice == "required")
        if channels.call_header:
            start = fill(channels.call_header, name=tool.name) + format.opener + format.lead
            call = f"{lark.literal(start)} {call} {lark.literal(format.end)}"
        options.append(call)
    return lark.rule(either(options))


def _in_channels(lark: Lark, request: Request, channels: Channels, calling: Calling | None) -> str:
    content = ANY_TEXT if request.json_schema is None else lark.json(narrowed(request.json_schema))
    options = [] if request.tool_choice == "required" else [f"{lark.literal(channels.content_header)} {content}"]
    if calling:
        options.append(_calls_in_channels(lark, request, calling.format, channels))
    thought = f"{lark.literal(channels.reasoning_header)} {lark.text_through(channels.separator)}"
    return f"({thought})? {either(options)}"


def _after_reasoning(lark: Lark, request: Request, calling: Calling | None) -> list[str]:
    # Some tokenizers start every answer with a space, which decoding drops.
    in_json = [] if request.json_schema is None else [f'" "? {lark.json(narrowed(request.json_schema))}']
    if not calling:
        return in_json
    format = calling.format
    calls = _calls(lark, request, calling)
    opener = lark.literal(format.opener)
    only_calls = f"({opener})? {calls}" if format.may_be_unmarked else f"{SOME_SPACE} {opener} {calls}"
    if request.tool_choice == "required":
        return [only_calls]
    if in_json:
        return [*in_json, only_calls]
    if format.may_be_unmarked:
        return [r"/\s*[^{\s](?s:.*)/", only_calls]
    return [lark.text_without(format.opener), f"{lark.text_through(format.opener)} {calls}"]


def answer_grammar(
    request: Request, thinking: Thinking | None, calling: Calling | None, special: Mapping[str, int]
) -> str:
    """`special` gives the ids of the marks that are special tokens."""
    lark = Lark(special)
    if isinstance(thinking, Channels):
        return lark.source(_in_channels(lark, request, thinking, calling))
    thought = ""
    if thinking:
        thought = f"{lark.text_through(thinking.closer)} {SOME_SPACE}"
        if not thinking.is_open:
            thought = f'("\\n"? {lark.literal(thinking.opener)} {thought})?'
    return lark.source(f"{thought} {either(_after_reasoning(lark, request, calling))}")
