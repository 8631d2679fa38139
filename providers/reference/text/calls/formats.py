"""The formats in which model families write tool calls, as data. One entry serves to write, read and enforce calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llama_wizard.generation import Json
from llama_wizard.providers.reference.text.calls.notations import (
    GemmaObject,
    JsonObject,
    Notation,
    PythonKeywords,
    Tags,
)
from llama_wizard.providers.reference.text.calls.patterns import fill

NINE_CHARACTERS = "[A-Za-z0-9]{9}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as: opener, lead, a call, then `between` and further calls, then end.

    A call is a head, its arguments and a tail. Of several ways to write a head or a tail, the usual one is first.
    """

    opener: str  # the mark that tells calls from content
    lead: str = ""
    heads: tuple[str, ...]
    notation: Notation = field(default_factory=JsonObject)
    tails: tuple[str, ...] = ("",)
    between: str | None  # None if a turn holds only one call
    end: str = ""
    id_pattern: str = "[0-9]{1,4}"  # of the $id that a model makes up
    may_be_unmarked: bool = False  # the opener may be left out, so an answer that starts with a brace may be a call
    stop_token: str = ""  # ends a turn of calls, if the usual end token doesn't
    is_told_by_token: bool = False  # only models that write this format have the opener in their vocabulary

    @property
    def fixed_text(self) -> str:
        """All that the format itself writes, in which to look for special tokens."""
        parts = (self.opener, self.lead, *self.heads, self.notation.fixed_text, *self.tails, self.between, self.end)
        return " ".join(filter(None, parts))

    def write_call(self, name: str, arguments: Json | str, number: int = 0) -> str:
        """Arguments that are not a JSON object, as in another model's broken call, are written as they are."""
        written = arguments if isinstance(arguments, str) else self.notation.write(arguments)
        return fill(self.heads[0], name=name, id=str(number)) + written + self.tails[0]

    def write(self, calls: Sequence[tuple[str, Json | str]]) -> str:
        """From each call's name and arguments."""
        start = ("" if self.may_be_unmarked else self.opener) + self.lead
        written = [self.write_call(name, arguments, number) for number, (name, arguments) in enumerate(calls)]
        if self.between is None:
            return "\n".join(start + call + self.end for call in written)
        return start + self.between.join(written) + self.end


JSON_HEAD = '{"name": "$name", "arguments": '


def _json_list(opener: str, closer: str = "", head: str = JSON_HEAD) -> ToolFormat:
    return ToolFormat(opener=opener, lead="[", heads=(head,), tails=("}",), between=", ", end=f"]{closer}")


def _function_tags(tag: str, notation: Tags) -> ToolFormat:
    return ToolFormat(
        opener=f"<{tag}>",
        lead="\n",
        heads=("<function=$name>\n",),
        notation=notation,
        tails=("</function>",),
        between=f"\n</{tag}>\n<{tag}>\n",
        end=f"\n</{tag}>",
    )


def _key_value_tags(gap: str) -> ToolFormat:
    return ToolFormat(
        opener="<tool_call>",
        heads=(f"$name{gap}",),
        notation=Tags(f"<arg_key>$key</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        tails=("</tool_call>",),
        between=f"{gap}<tool_call>",
        stop_token="<|observation|>",
    )


def _invoke_tags(prefix: str, section: str, marks_strings: bool) -> ToolFormat:
    before = f'<{prefix}parameter name="$key"'
    after = f"</{prefix}parameter>\n"
    marked = Tags(f'{before} string="true">', after, f'{before} string="false">')
    return ToolFormat(
        opener=f"<{prefix}{section}>",
        lead="\n",
        heads=(f'<{prefix}invoke name="$name">\n',),
        notation=marked if marks_strings else Tags(f"{before}>", after),
        tails=(f"</{prefix}invoke>",),
        between="\n",
        end=f"\n</{prefix}{section}>",
    )


def _deepseek(mark: str) -> str:
    """DeepSeek spells its tokens with full-width bars, and low blocks for spaces."""
    return f"<\uff5c{mark.replace(' ', '▁')}\uff5c>"


HERMES = ToolFormat(
    opener="<tool_call>",
    lead="\n",
    heads=(JSON_HEAD,),
    tails=("}",),
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
# For a model that was taught no format. Allowed a second call, it tends to repeat the first for ever.
UNTAUGHT = replace(HERMES, between=None)

LLAMA_3 = ToolFormat(
    opener="<|python_tag|>",
    heads=('{"name": "$name", "parameters": ',),
    tails=("}",),
    between=None,
    may_be_unmarked=True,
    stop_token="<|eom_id|>",
)
MISTRAL = replace(_json_list("[TOOL_CALLS]"), tails=("}", ', "id": "$id"}'), id_pattern=NINE_CHARACTERS)
MISTRAL_NAMED = ToolFormat(
    opener="[TOOL_CALLS]",
    heads=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
    between="[TOOL_CALLS]",
    id_pattern=NINE_CHARACTERS,
)
# A message of its own, addressed to the tool. The template names the recipient before the channel, and models after it.
HARMONY = ToolFormat(
    opener="<|start|>assistant",
    heads=tuple(
        f"{header}{content_type}<|message|>"
        for header in (" to=functions.$name<|channel|>commentary", "<|channel|>commentary to=functions.$name")
        for content_type in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ),
    between=None,
    stop_token="<|call|>",
)
_DEEPSEEK = ToolFormat(
    opener=_deepseek("tool calls begin"),
    heads=(f"{_deepseek('tool call begin')}$name{_deepseek('tool sep')}",),
    tails=(_deepseek("tool call end"),),
    between="",
    end=_deepseek("tool calls end"),
)

FORMATS = {
    "hermes": HERMES,
    "llama-3": LLAMA_3,
    "mistral": MISTRAL,
    "mistral-named": MISTRAL_NAMED,
    "granite-3": replace(_json_list("<|tool_call|>"), is_told_by_token=True),
    "apriel": _json_list("<tool_calls>", "</tool_calls>"),
    "apertus": _json_list("<|tools_prefix|>", "<|tools_suffix|>", '{"$name": '),
    "firefunction": _json_list("functools"),
    "cohere": replace(
        _json_list("<|START_ACTION|>", head='{"tool_call_id": "$id", "tool_name": "$name", "parameters": '),
        lead="[\n    ",
        between=",\n    ",
        end="\n]<|END_ACTION|>",
    ),
    "gigachat": ToolFormat(opener="<|function_call|>", heads=(JSON_HEAD,), tails=("}",), between=None),
    "qwen-xml": _function_tags("tool_call", Tags("<parameter=$key>\n", "\n</parameter>\n")),
    "seed": _function_tags("seed:tool_call", Tags("<parameter=$key>", "</parameter>\n")),
    "glm-4.5": _key_value_tags("\n"),
    "glm-4.7": _key_value_tags(""),
    "functionary": ToolFormat(
        opener="<function=", heads=("$name>",), tails=("</function>",), between="<function=", stop_token="<|eom_id|>"
    ),
    "gemma-4": ToolFormat(
        opener="<|tool_call>",
        heads=("call:$name",),
        notation=GemmaObject(),
        between="<tool_call|><|tool_call>",
        end="<tool_call|>",
        stop_token="<|tool_response>",
    ),
    "harmony": HARMONY,
    "lfm2": ToolFormat(
        opener="<|tool_call_start|>",
        lead="[",
        heads=("$name",),
        notation=PythonKeywords(),
        between=", ",
        end="]<|tool_call_end|>",
        is_told_by_token=True,
    ),
    "kimi": ToolFormat(
        opener="<|tool_calls_section_begin|>",
        heads=("<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",),
        tails=("<|tool_call_end|>",),
        between="",
        end="<|tool_calls_section_end|>",
        is_told_by_token=True,
    ),
    "deepseek-r1": replace(
        _DEEPSEEK,
        heads=(f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}$name\n```json\n",),
        tails=(f"\n```{_deepseek('tool call end')}",),
        between="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": _invoke_tags("\uff5cDSML\uff5c", "function_calls", marks_strings=True),
    "deepseek-v4": _invoke_tags("\uff5cDSML\uff5c", "tool_calls", marks_strings=True),
    "glimmer": replace(_invoke_tags("atem:", "function_calls", marks_strings=False), between=None),
}
