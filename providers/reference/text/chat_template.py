"""A model's chat template: renders a chat with its tools, and tells how the answer will be written."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import chain, groupby, zip_longest
from typing import NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Message, Tool, ToolCall
from llama_wizard.providers.reference.text.splitters import Thinking
from llama_wizard.providers.reference.text.tool_formats import MISTRAL, UNTAUGHT, ToolFormat, format_in

_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


class _GenerationTag(Extension):
    """Templates mark the assistant's part with {% generation %}, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tool_json(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _with_tools_described(messages: Sequence[Message], tools: Sequence[Tool], format: ToolFormat) -> list[Message]:
    listing = "\n".join(json.dumps(_tool_json(tool)["function"], ensure_ascii=False) for tool in tools)
    example = format.write([("tool_name", '{"argument_name": "value"}')])
    description = f"You can call these tools:\n{listing}\n\nTo call a tool, write:\n{example}"
    first, *rest = messages
    return [replace(first, content=f"{description}\n\n{first.content}"), *rest]


def _with_calls_as_text(messages: Sequence[Message], format: ToolFormat) -> list[Message]:
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message.tool_calls:
            calls = format.write([(call.name, call.arguments or "{}") for call in message.tool_calls])
            message = replace(message, content=f"{message.content}\n{calls}".lstrip(), tool_calls=())
        elif message.role == "tool":
            earlier = f"{plain.pop().content}\n" if index and messages[index - 1].role == "tool" else ""
            message = Message("user", f"{earlier}<tool_response>\n{message.content}\n</tool_response>")
        plain.append(message)
    return plain


def _with_results_in_order(messages: Sequence[Message], one_call_a_turn: bool) -> list[Message]:
    """Clients match a result to its call by id, but most templates write no ids: there only its place tells."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and turns and turns[-1][0].tool_calls:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    ordered: list[Message] = []
    for message, results in turns:
        calls = message.tool_calls
        places = {call.id: place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(result.tool_call_id or "", len(places)))
        if one_call_a_turn and len(calls) > 1:
            singles = [replace(message, tool_calls=calls[:1]), *(Message(message.role, "", (c,)) for c in calls[1:])]
            ordered += filter(None, chain.from_iterable(zip_longest(singles, results)))
        else:
            ordered += [message, *results]
    return ordered


def _with_runs_joined(messages: Sequence[Message]) -> list[Message]:
    """For templates whose roles must alternate. OpenAI's clients know no such rule."""
    joined = []
    for (role, has_calls), group in groupby(messages, lambda message: (message.role, bool(message.tool_calls))):
        run = list(group)
        stay_apart = has_calls or role == "tool"
        joined += run if stay_apart else [replace(run[0], content="\n\n".join(message.content for message in run))]
    return joined


class ChatTemplate:
    """One that knows nothing of tools, or has a format that we can't read, gets them as text in Hermes's format."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        own_format = format_in(source)
        self.tool_format = own_format or UNTAUGHT
        self._writes_calls = own_format is not None and "tool_calls" in source
        self._lists_tools = own_format is not None

    @cached_property
    def _sandbox(self) -> ImmutableSandboxedEnvironment:
        # A template is a stranger's code. These settings are the ones that its author tested with.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals["raise_exception"] = _raise_from_template
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        return sandbox

    @cached_property
    def _template(self) -> jinja2.Template:
        return self._sandbox.from_string(self._source)

    @cached_property
    def _variables(self) -> set[str]:
        return {name.name for name in self._sandbox.parse(self._source).find_all(jinja2.nodes.Name)}

    def _call_id(self, given: str) -> str:
        """Mistral's templates refuse any but nine letters and digits."""
        if self.tool_format.opener != MISTRAL.opener or re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _call_json(self, call: ToolCall) -> Json:
        try:
            arguments = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):  # another model's broken call is still part of the chat
            arguments = call.arguments
        return {
            "id": self._call_id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def _turn(self, message: Message) -> Json:
        optional = {
            "tool_calls": [self._call_json(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id and self._call_id(message.tool_call_id),
            "name": message.name,
            "reasoning_content": message.reasoning,
        }
        return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}

    def _check_options(self, options: Json, ours: Json, prompt: str) -> None:
        for name, value in options.items():
            # Clients turn thinking off whatever the model. Only one that is made to think can't comply.
            thinking = self.thinking(prompt)
            asks_nothing = name == "enable_thinking" and value is False and not (thinking and thinking.has_begun)
            if name in ours or not (name in self._variables or asks_nothing):
                option = name if name == "reasoning_effort" else "chat_template_kwargs"
                raise OptionError(option, f"This model's chat template has no setting {name}.", "Leave it out.")

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), options: Json | None = None) -> str:
        try:
            if tools and not (self._lists_tools and "tools" in self._variables):
                messages, tools = _with_tools_described(messages, tools, self.tool_format), ()
            messages = _with_results_in_order(messages, self._writes_calls and self.tool_format.between is None)
            if not self._writes_calls:
                messages = _with_calls_as_text(messages, self.tool_format)
            variables = {
                "messages": [self._turn(message) for message in messages],
                "tools": [_tool_json(tool) for tool in tools] or None,
                "documents": None,
                "add_generation_prompt": True,
                **self._special_tokens,
            }
            try:
                prompt = self._template.render((options or {}) | variables)
            except jinja2.TemplateError:
                variables["messages"] = [self._turn(message) for message in _with_runs_joined(messages)]
                prompt = self._template.render((options or {}) | variables)
        except Exception as error:  # a template can raise whatever its expressions do
            problem = f"The model's chat template refused these messages: {error}"
            raise OptionError("messages", problem, "Check their roles and order.") from error
        self._check_options(options or {}, variables, prompt)
        return prompt

    def thinking(self, prompt: str) -> Thinking | None:
        """How the answer to this rendered prompt marks its reasoning, if it can have any."""
        for marks in _THINKING:
            if (marks.opener in self._source or marks.closer in self._source) and not prompt.rstrip().endswith(
                marks.closer
            ):
                return replace(marks, has_begun=prompt.rstrip().endswith(marks.opener))
        return None
