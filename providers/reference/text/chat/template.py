"""A model's chat template: renders every message of a chat, and tells how the answer will be written."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Message, Tool
from llama_wizard.providers.reference.text.chat import mending, probes
from llama_wizard.providers.reference.text.chat.options import template_variables, wants_thinking
from llama_wizard.providers.reference.text.chat.renderer import Renderer
from llama_wizard.providers.reference.text.chat.sandbox import RefusalError, Sandbox, time_limit
from llama_wizard.providers.reference.text.reasoning import Channels, Enclosure, Thinking

# Put after each text in a trial rendering, to see that it arrives. No template changes letters and digits.
_TRACER = f"tracer{secrets.token_hex(6)}x"


@dataclass(frozen=True)
class RenderedChat:
    """A prompt's text, and how the answer to it is marked up."""

    text: str
    thinking: Thinking | None = None
    expects_thinking: bool = False  # otherwise reasoning is still read, but a grammar leaves no room for it
    content_marks: Enclosure | None = None


def _check_nothing_is_lost(renderer: Renderer, chat: Sequence[Message], tools: Sequence[Tool], variables: Json) -> None:
    """Templates trim and escape text, so it can't simply be looked for in the prompt."""
    traced: list[str] = []

    def trace(text: str, what: str) -> str:
        if not text.strip():
            return text
        traced.append(what)
        return f"{text}{_TRACER}{len(traced) - 1}x"

    chat = [
        replace(
            message,
            content=trace(message.content, f"a message of role {message.role}"),
            tool_calls=tuple(replace(call, name=trace(call.name, "a tool call")) for call in message.tool_calls),
        )
        for message in chat
    ]
    tools = [replace(tool, name=trace(tool.name, "a tool")) for tool in tools]
    arrived = set(map(int, re.findall(rf"{_TRACER}(\d+)x", renderer.render(chat, tools, variables))))
    for number, what in enumerate(traced):
        if number not in arrived:
            raise RefusalError(f"it leaves out {what}")


def _render_unfinished(renderer: Renderer, chat: Sequence[Message], tools: Sequence[Tool], variables: Json) -> str:
    """The chat up to the end of its last message's text."""
    last = replace(chat[-1], content=f"{chat[-1].content}{_TRACER} ")
    rendered = renderer.render([*chat[:-1], last], tools, variables, add_generation_prompt=False)
    text, found, rest = rendered.rpartition(_TRACER)
    if not found:
        raise RefusalError("it leaves out the message that is to be continued")
    # A template that trims messages never showed its model a trailing space.
    return text if rest.startswith(" ") else text.rstrip()


class ChatTemplate:
    """A chat template, with what probing it tells of its model. Each probe runs when it is first needed."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], has_token: probes.HasToken = lambda text: False
    ) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self._has_token = has_token

    @cached_property
    def _renderer(self) -> Renderer:
        return probes.with_needed_variables(Renderer(Sandbox(self._source), self._special_tokens))

    @cached_property
    def fault(self) -> str | None:
        """Why it can render no chat at all, if that is so."""
        try:
            self._renderer  # noqa: B018
        except OptionError as error:
            return error.problem
        return None

    @cached_property
    def _reasoning(self) -> probes.ReasoningStyle:
        return probes.probe_reasoning(self._renderer, self._has_token)

    @property
    def thinks(self) -> bool:
        return self._reasoning.is_taught

    @cached_property
    def tool_style(self) -> probes.ToolStyle:
        return probes.probe_tools(self._renderer, self._reasoning.thinking, self._has_token)

    def after_an_answer(self) -> str:
        """What the template writes after an answer's content, which is what its model writes to end one."""
        return probes.after_an_answer(self._renderer)

    def _with_tools(
        self, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[Renderer, mending.Chat, Sequence[Tool]]]:
        """Ways to give the template the chat and its tools, the best first. What it can't write goes in as text."""
        if not tools and not any(message.tool_calls or message.role == "tool" for message in messages):
            yield self._renderer, list(messages), ()
            return
        style = self.tool_style
        chat = mending.with_results_in_order(messages, style.writes_calls and style.format.between is None)
        if not style.writes_calls:
            chat = mending.with_calls_as_text(chat, style.format)
            if not style.lists_tools:
                chat = mending.with_stray_results_from_user(chat)
        if style.lists_tools or not tools:
            yield style.renderer, chat, tools
        if tools:  # a template that lists tools may still fail on an unusual schema
            yield style.renderer, mending.with_tools_described(chat, tools, style.format), ()

    def _text(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json, continues: bool) -> str:
        refusals = []
        for renderer, chat, listed in self._with_tools(messages, tools):
            for arranged in mending.arrangements(chat, lambda: self.tool_style.format):
                if continues and arranged[-1].role != "assistant":
                    continue
                try:
                    _check_nothing_is_lost(renderer, arranged, listed, variables)
                    if continues:
                        return _render_unfinished(renderer, arranged, listed, variables)
                    return renderer.render(arranged, listed, variables)
                except RefusalError as refusal:
                    refusals.append(str(refusal)[:500])
        problem = f"The model's chat template refused these messages: {refusals[0].rstrip('.')}."
        raise OptionError("messages", problem, "Check their roles and order.")

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        options: Json | None = None,
        continues: bool = False,
    ) -> RenderedChat:
        """With `continues`, the answer goes on from the text of the last message, which is the assistant's."""
        options = options or {}
        style = self._reasoning
        variables = template_variables(options, self._renderer, isinstance(style.thinking, Channels))
        with time_limit():
            text = self._text(messages, tools, variables, continues)
        thinking = style.thinking
        if continues:
            begun = messages[-1].content
            if isinstance(thinking, Enclosure):
                is_open = begun.lstrip().startswith(thinking.opener) and thinking.closer not in begun
                thinking = replace(thinking, is_open=True) if is_open else None
            return RenderedChat(text, thinking)
        if not isinstance(thinking, Enclosure):
            return RenderedChat(text, thinking, style.is_taught, style.content_marks)
        is_open = style.is_taught and text.rstrip().endswith(thinking.opener)
        if is_open and wants_thinking(options) is False:
            option = "chat_template_kwargs" if "enable_thinking" in options else "reasoning_effort"
            problem = "This model always reasons: enable_thinking false and reasoning_effort none can't turn that off."
            raise OptionError(option, problem, "Leave it out.")
        is_expected = style.is_taught and not text.rstrip().endswith(thinking.closer)
        return RenderedChat(text, replace(thinking, is_open=is_open), is_expected, style.content_marks)
