"""Learns how a template's model writes its answers, by rendering made-up chats and reading them back.

Words in a template's source prove nothing: they may stand in a comment, or in a branch that never runs.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from llama_wizard.generation import Json, Message, Tool, ToolCall
from llama_wizard.providers.reference.text.calls.formats import FORMATS, NINE_CHARACTERS, UNTAUGHT, ToolFormat
from llama_wizard.providers.reference.text.calls.patterns import atoms, loosely
from llama_wizard.providers.reference.text.calls.reading import Calling, read_calls
from llama_wizard.providers.reference.text.chat.renderer import Renderer
from llama_wizard.providers.reference.text.chat.sandbox import RefusalError
from llama_wizard.providers.reference.text.reasoning import (
    CHANNELS,
    CONTENT_MARKS,
    REASONING_MARKS,
    Channels,
    Enclosure,
    Thinking,
)
from llama_wizard.providers.reference.text.splitters import ChannelSplitter

HasToken = Callable[[str], bool]

QUESTION = Message("user", "ProbeQuestion")
_ANSWER = Message("assistant", "ProbeAnswer")
_REASONING = "ProbeReasoning"
_ARGUMENTS = {"city": "Probe City", "days": 3}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A"}, "days": {"type": "integer", "description": "B"}},
    "required": ["city", "days"],
}
_TOOLS = (Tool("probe_first", "C", _SCHEMA), Tool("probe_second", "D", _SCHEMA))
_CALLS = tuple(ToolCall(f"probecal{index}", tool.name, json.dumps(_ARGUMENTS)) for index, tool in enumerate(_TOOLS))
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_THINKING_OFF = {"enable_thinking": False, "thinking": False}


def attempt(
    renderer: Renderer,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    options: Json | None = None,
) -> str:
    """The rendered chat, with a generation prompt unless the assistant spoke last. Empty if the template refuses it."""
    try:
        return renderer.render(messages, tools, options, add_generation_prompt=messages[-1].role != "assistant")
    except RefusalError:
        return ""


def _after_question(rendered: str) -> str:
    return rendered.rpartition(QUESTION.content)[2]


def with_needed_variables(renderer: Renderer) -> Renderer:
    candidates = (renderer, replace(renderer, needs_tool_list=True), replace(renderer, needs_functions=True))
    return next((candidate for candidate in candidates if attempt(candidate, [QUESTION])), renderer)


def after_an_answer(renderer: Renderer) -> str:
    """What the template writes after an answer's content: the end of the turn, or else the start of the next."""
    for chat in ([QUESTION, _ANSWER], [QUESTION, _ANSWER, QUESTION]):
        following = attempt(renderer, chat).partition(_ANSWER.content)[2].lstrip()
        for marks in CONTENT_MARKS:
            following = following.removeprefix(marks.closer).lstrip()
        if following:
            return following
    return ""


@dataclass(frozen=True)
class ReasoningStyle:
    """How a model marks its reasoning and its content, if it does."""

    thinking: Thinking | None
    is_taught: bool  # the template knows these marks, and not just the vocabulary
    content_marks: Enclosure | None


def _written_back(renderer: Renderer) -> Thinking | None:
    """The marks that the template puts around an earlier answer's reasoning."""
    chat = [QUESTION, replace(_ANSWER, reasoning=_REASONING)]
    before, _, rest = _after_question(attempt(renderer, chat, options=_THINKING_ON)).partition(_REASONING)
    closer, found, _ = rest.partition(_ANSWER.content)
    if not found or not closer.strip():
        return None
    known: list[Thinking] = [channels for channels in CHANNELS if before.endswith(channels.reasoning_header)]
    known += [marks for marks in REASONING_MARKS if marks.closer in closer]
    if known:
        return known[0]
    prompt = _after_question(attempt(renderer, [QUESTION], options=_THINKING_ON))
    if not before.startswith(prompt.rstrip()) or not before.strip():
        return None
    # If the generation prompt already holds the opener, that is its last atom.
    opener = before.removeprefix(prompt.rstrip()).strip() or atoms(before)[-1]
    return Enclosure(opener, closer.strip())


def _is_dropped_from_history(renderer: Renderer, marks: Enclosure) -> bool:
    earlier = Message("assistant", f"{marks.opener}{_REASONING}{marks.closer}Earlier")
    rendered = attempt(renderer, [QUESTION, earlier, QUESTION, _ANSWER, QUESTION])
    return "Earlier" in rendered and _REASONING not in rendered


def probe_reasoning(renderer: Renderer, has_token: HasToken) -> ReasoningStyle:
    chats = ([QUESTION], [QUESTION, _ANSWER])
    shown = "".join(attempt(renderer, chat, options=each) for chat in chats for each in (_THINKING_ON, _THINKING_OFF))
    wrapped = (marks for marks in CONTENT_MARKS if marks.opener + _ANSWER.content in shown or marks.closer in shown)
    content_marks = next(wrapped, None)

    thinking = _written_back(renderer) or next((each for each in CHANNELS if each.content_header in shown), None)
    for marks in REASONING_MARKS:
        if not thinking and (marks.opener in shown or marks.closer in shown):
            thinking = marks
    for marks in REASONING_MARKS:
        if not thinking and _is_dropped_from_history(renderer, marks):
            thinking = marks
    if thinking:
        return ReasoningStyle(thinking, True, content_marks)
    in_vocabulary = next((marks for marks in REASONING_MARKS if has_token(marks.closer)), None)
    return ReasoningStyle(in_vocabulary, False, content_marks)


@dataclass(frozen=True)
class ToolStyle:
    """How a model calls tools, and how much of that its template writes by itself."""

    renderer: Renderer
    format: ToolFormat
    lists_tools: bool
    writes_calls: bool


def _rendered_calls(renderer: Renderer, calls: tuple[ToolCall, ...]) -> str:
    chat = [QUESTION, Message("assistant", "", calls)]
    return _after_question(attempt(renderer, chat, _TOOLS) or attempt(renderer, chat))


def _reads_back(format: ToolFormat, text: str, count: int) -> bool:
    if format.opener not in text and not format.may_be_unmarked:
        return False
    calls, _ = read_calls(text, Calling(format, {tool.name: _SCHEMA for tool in _TOOLS}))
    expected = [(call.name, _ARGUMENTS) for call in _CALLS[:count]]
    return [(call.name, json.loads(call.arguments)) for call in calls] == expected


def _own_format(renderer: Renderer, thinking: Thinking | None) -> ToolFormat | None:
    """The format that reads the template's rendering of a call as that call, with nothing strange before it."""
    prompt = _after_question(attempt(renderer, [QUESTION]))
    usual = {*atoms(prompt), *atoms(_after_question(attempt(renderer, [QUESTION, _ANSWER])))}
    usual.update(atoms(thinking.fixed_text) if thinking else ())

    def as_generated(count: int) -> str:
        text = _rendered_calls(renderer, _CALLS[:count]).removeprefix(prompt)
        return ChannelSplitter().push(text)[1] if isinstance(thinking, Channels) else text

    one = as_generated(1)
    fitting = [
        format
        for format in FORMATS.values()
        if _reads_back(format, one, 1)
        and (format.may_be_unmarked or usual.issuperset(atoms(one.partition(format.opener)[0])))
    ]
    if not fitting:
        return None
    # Reading is lenient, so several formats may fit. The grammar needs the one that is spelled as the template's is.
    format = next((each for each in fitting if each.write_call(_TOOLS[0].name, _ARGUMENTS) in one), fitting[0])
    return format if _reads_back(format, as_generated(2), 2) else replace(format, between=None)


def _described_format(listing: str, has_token: HasToken) -> ToolFormat | None:
    """For a template that lists tools but leaves calls in the content: by its example of one, or by a special token."""
    for format in FORMATS.values():
        start = (format.lead + format.heads[0]).partition("$")[0].strip().removesuffix('"')
        if len(start) > 1 and loosely(format.opener + start).search(listing):
            return format
    told = (format for format in FORMATS.values() if format.is_told_by_token)
    return next((format for format in told if format.opener in listing or has_token(format.opener)), None)


def probe_tools(renderer: Renderer, thinking: Thinking | None, has_token: HasToken) -> ToolStyle:
    listing = attempt(renderer, [QUESTION], _TOOLS)
    lists_tools = all(tool.name in listing for tool in _TOOLS)
    candidates = (renderer, replace(renderer, needs_text_arguments=True))
    for candidate in candidates:
        if format := _own_format(candidate, thinking):
            candidate = replace(candidate, needs_short_ids=format.id_pattern == NINE_CHARACTERS)
            return ToolStyle(candidate, format, lists_tools, writes_calls=True)
    writes_calls = any(_TOOLS[0].name in _rendered_calls(candidate, _CALLS[:1]) for candidate in candidates)
    if lists_tools and not writes_calls and (format := _described_format(listing, has_token)):
        return ToolStyle(renderer, format, lists_tools=True, writes_calls=False)
    # The template's own list of tools would teach a format that we can't read, so it is given none.
    return ToolStyle(renderer, UNTAUGHT, lists_tools=False, writes_calls=False)
