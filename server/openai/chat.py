"""The body of OpenAI's chat completions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Message, Request, Tool, ToolCall
from llama_wizard.server.openai.completions import OpenAiBody
from llama_wizard.server.order import Order
from llama_wizard.server.reading import Body

MOST_TOOLS = 128


class Returned(Body):
    """Clients send back what they were given, with notes that they or other servers added."""

    model_config = ConfigDict(extra="ignore")


class Part(Returned):
    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in ("text", "refusal", None):
            raise ValueError(f"This server reads only text, and no {data['type']}")
        return data


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class CalledFunction(Returned):
    name: str
    arguments: str = "{}"


class Call(Returned):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Returned):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    refusal: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("A tool message needs tool_call_id")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant message may have tool_calls")
        return self

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            "\n".join(part.text for part in self.content or ()) or self.refusal,
            tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls),
            self.tool_call_id,
            self.name,
            self.reasoning,
        )


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"]
    function: Function

    def tool(self) -> Tool:
        return Tool(**dict(self.function))


class AllowedTools(Body):
    mode: Literal["none", "auto", "required"]
    tools: Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS)] | None = None  # None allows all


class ToolChoice(Body):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, data: Any) -> Any:
        if isinstance(data, str) and data not in ("none", "auto", "required"):
            raise ValueError("Input should be 'none', 'auto', 'required' or an object that names a function")
        return {"type": "allowed_tools", "allowed_tools": {"mode": data}} if isinstance(data, str) else data

    def allowed(self) -> AllowedTools:
        if self.type == "function" and self.function:
            return AllowedTools(mode="required", tools=[FunctionTool(type="function", function=self.function)])
        if self.type == "allowed_tools" and self.allowed_tools:
            return self.allowed_tools
        raise OptionError("tool_choice", f"tool_choice has no field {self.type}.", "Add it.")


class ChatBody(OpenAiBody):
    harmless: ClassVar = {
        "store": [False],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
    }
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[FunctionTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})

    def _offered(self, allowed: AllowedTools) -> list[Tool]:
        """The model is shown only the tools that it may call."""
        tools = {tool.function.name: tool.tool() for tool in self.tools}
        if len(tools) < len(self.tools):
            raise OptionError("tools", "Two tools have the same name.", "Rename one.")
        names = list(tools) if allowed.tools is None else [tool.function.name for tool in allowed.tools]
        for name in names:
            if name not in tools:
                raise OptionError("tool_choice", f"tool_choice names {name}, which is not in tools.", "Add it there.")
        return [] if allowed.mode == "none" else [tool for name, tool in tools.items() if name in names]

    def _template_options(self) -> Json:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        effort = (
            {"enable_thinking": False}
            if self.reasoning_effort == "none"
            else {"reasoning_effort": self.reasoning_effort}
        )
        return effort | self.chat_template_kwargs

    def order(self) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs", "top_logprobs needs logprobs.", "Set logprobs to true.")
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        choice = self.tool_choice
        allowed = choice.allowed() if choice else AllowedTools(mode="auto")
        request = Request(
            [message.message() for message in self.messages],
            self.sampling(self.top_logprobs if self.logprobs else None, max_tokens=max_tokens),
            json_schema=self.response_format.rules(),
            tools=self._offered(allowed),
            tool_choice="required" if allowed.mode == "required" else "auto",
            parallel_tool_calls=self.parallel_tool_calls and not (choice and choice.type == "function"),
            template_options=self._template_options(),
        )
        return Order([request], self.stream, self.n)
