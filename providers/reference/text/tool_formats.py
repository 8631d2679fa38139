"""How model families write tool calls, and how to read them back."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from llama_wizard.generation import ToolCall

_JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings
_GAP = re.compile(r"[\s;,]*")
_NAMED_CALL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as: start, head, arguments, tail, then `between` and further calls, then end."""

    opener: str  # the mark that calls follow
    closer: str = ""
    start: str
    head: str  # with NAME for the tool's name
    tail: str = "}"
    between: str | None  # None if a turn holds only one call
    end: str = ""
    inner_marks: tuple[str, ...] = ()
    id_mark: str = ""  # between the name and an id that the model may make up
    has_id_field: bool = False  # the model may make up an "id" after the arguments
    may_be_unmarked: bool = False  # an answer that starts with a brace may be a call

    @property
    def marks(self) -> tuple[str, ...]:
        """The parts that a tokenizer may have a special token for."""
        return tuple(filter(None, (self.opener, self.closer, self.id_mark, *self.inner_marks)))

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From each call's name and arguments."""
        written = [self.head.replace("NAME", name) + arguments + self.tail for name, arguments in calls]
        if self.between is None:
            return "\n".join(self.start + call + self.end for call in written)
        return self.start + self.between.join(written) + self.end


_JSON_HEAD = '{"name": "NAME", "arguments": '
HERMES = ToolFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    start="<tool_call>\n",
    head=_JSON_HEAD,
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
# For a model that was taught no format. Allowed a second call, it tends to repeat the first for ever.
UNTAUGHT = replace(HERMES, between=None)
LLAMA_3 = ToolFormat(
    opener="<|python_tag|>", start="", head='{"name": "NAME", "parameters": ', between=None, may_be_unmarked=True
)
MISTRAL = ToolFormat(
    opener="[TOOL_CALLS]", start="[TOOL_CALLS][", head=_JSON_HEAD, between=", ", end="]", has_id_field=True
)
MISTRAL_NAMED = ToolFormat(
    opener="[TOOL_CALLS]",
    start="[TOOL_CALLS]",
    head="NAME[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    inner_marks=("[ARGS]",),
    id_mark="[CALL_ID]",
)


def format_in(template: str) -> ToolFormat | None:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        # Some families put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA_3 if "ipython" in template or "<|python_tag|>" in template else None


def _call(value: object) -> ToolCall:
    # Small Llamas copy the shape in which their tools were listed, whole or in part.
    if isinstance(value, dict) and "name" not in value:
        function = value.get("function")
        value = function if isinstance(function, dict) else value | {"name": function}
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("not a call")
    return ToolCall(f"call_{secrets.token_hex(12)}", name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _calls_at(text: str, at: int, format: ToolFormat) -> tuple[list[ToolCall], int]:
    """The calls that stand one after another from `at`, and where they end."""
    calls: list[ToolCall] = []
    while gap := _GAP.match(text, at):
        try:
            if named := _NAMED_CALL.match(text, gap.end()):
                arguments, end = _JSON.raw_decode(text, named.end())
                value = {"name": named[1], "arguments": arguments}
            else:
                value, end = _JSON.raw_decode(text, gap.end())
            calls += [_call(item) for item in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            if format.closer and text.startswith(format.closer, gap.end()):
                at = gap.end() + len(format.closer)
            break
        at = end
    return calls, at


def read_calls(text: str, format: ToolFormat, names: Collection[str]) -> tuple[list[ToolCall], str]:
    """The calls, and the text around them. What is no whole call stays text, unless it ends a run of calls."""
    calls: list[ToolCall] = []
    rest, at = "", 0
    if format.may_be_unmarked:
        found, end = _calls_at(text, 0, format)
        # With no mark, only a tool's name tells a call from an answer in JSON.
        if found and all(call.name in names for call in found):
            calls, at = found, end
    while (mark := text.find(format.opener, at)) >= 0:
        after = mark + len(format.opener)
        found, end = _calls_at(text, after, format)
        if calls and not found and format.opener not in text[after:]:  # the answer was cut off
            text = text[:mark]
            break
        rest += text[at : mark if found else after]
        calls, at = calls + found, end if found else after
    rest += text[at:]
    return calls, rest.rstrip() if calls else rest
