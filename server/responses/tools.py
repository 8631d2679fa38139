"""The Responses API's kinds of tool, each as a plain function that a model can call."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Tool
from llama_wizard.server.bodies import MOST_TOOLS, TOOL_NAME, Returned, note_ignored


def flat_name(namespace: str | None, name: str) -> str:
    """The one name by which a model calls a tool in a namespace."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def as_arguments(text: str) -> str:
    """A custom tool takes free text. To the model it is a function whose only argument is `input`."""
    return json.dumps({"input": text}, ensure_ascii=False)


def as_input(arguments: str) -> str:
    try:
        text = json.loads(arguments)["input"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments


class InputFormat(Returned):
    """What a custom tool takes: any text, or text that fits a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    def lark(self) -> str:
        if self.syntax == "lark":
            return self.definition
        escapes = {"/": r"\/", "\n": r"\n"}
        pattern = re.sub(r"\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), self.definition)
        return f"start: /{pattern}/"


class ToolEntry(Returned):
    """An entry of `tools`: a function, a custom tool, a namespace of those, or a tool that only OpenAI hosts."""

    type: str
    name: str = Field("", pattern=TOOL_NAME)
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: InputFormat | None = None
    tools: list["ToolEntry"] = Field([], max_length=MOST_TOOLS, fail_fast=True)

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")

    def tool(self, name: str, description: str) -> Tool:
        if self.type == "function":
            return Tool(name, description, self.parameters, self.strict)
        text: Json = {"type": "string"}
        grammar = None
        if self.format and self.format.type == "grammar":
            grammar = self.format.lark()
            text["description"] = f"Text that fits this {self.format.syntax} grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Tool(name, description, schema, strict=True, grammar=grammar)


@dataclass(frozen=True)
class Offer:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    entry: ToolEntry
    namespace: str | None


def offers_in(entries: list[ToolEntry]) -> list[Offer]:
    offers = []
    for outer in entries:
        namespace = outer.name if outer.type == "namespace" else None
        preface = outer.description if namespace else ""
        for entry in outer.tools if namespace else [outer]:
            if entry.is_hosted:  # Codex always offers web_search, and would stop at a refusal
                note_ignored(entry.type)
                continue
            if not entry.name or entry.type == "namespace":
                raise OptionError("tools", "Each tool needs a name, and namespaces can't be nested.", "Correct it.")
            description = f"{preface}\n\n{entry.description}".strip()
            offers.append(Offer(entry.tool(flat_name(namespace, entry.name), description), entry, namespace))
            preface = ""  # the model reads a namespace's description once
    if len(offers) > MOST_TOOLS:
        raise OptionError(
            "tools", f"There are {len(offers)} tools, and a request may have {MOST_TOOLS}.", "Send fewer."
        )
    return offers
