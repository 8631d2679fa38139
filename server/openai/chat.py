"""The body of OpenAI's chat completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Message, Request, Tool
from llama_wizard.server.bodies import MOST_MESSAGES, MOST_TOOLS, TOOL_NAME, Body, Returned, text_as, text_part
from llama_wizard.server.chats import earlier_call, offered, thinking_options
from llama_wizard.server.openai.options import OpenAiBody
from llama_wizard.server.order import Order


class Part(Returned):
    """One piece of a message's content."""

    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in ("text", "refusal", None):
            raise ValueError(f"This server reads only text, and no {data['type']}")
        return data


class CalledFunction(Returned):
    """The name and arguments of an earlier call."""

    name: str
    arguments: str = "{}"


class Call(Returned):
    """A tool call in the chat's history."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Returned):
    """One message of the chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), text_as(text_part)] | None = None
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
            tuple(earlier_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls),
            self.tool_call_id,
            self.name,
            self.reasoning,
        )


class Function(Body):
    """The definition of a tool."""

    name: str = Field(pattern=TOOL_NAME)
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    grammar: str | None = None  # our own addition, with which the remote provider forwards a custom tool


class FunctionTool(Body):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        return Tool(**dict(self.function))


class AllowedTools(Body):
    """Which tools the model may call, and whether it must call one."""

    mode: Literal["none", "auto", "required"]
    tools: Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS)] | None = None  # None allows all


class ToolChoice(Body):
    """`tool_choice`, given as a word, as one function, or as a list of allowed tools."""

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


class Reasoning(Body):
    """`reasoning`, as OpenRouter's clients send it."""

    effort: str | None = None
    enabled: bool | None = None


class Thinking(Body):
    """`thinking`, as Anthropic's and DeepSeek's clients send it."""

    type: str


class TemplateBody(Body):
    """The fields that decide how a chat is written as a prompt."""

    messages: list[ChatMessage] = Field([], max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field([], max_length=MOST_TOOLS)
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Each server has its own way to ask for reasoning. The first that is given counts.
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    think: bool | str | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | bool | None = None

    def _think(self) -> bool | str | None:
        asked = (
            self.reasoning_effort,
            self.reasoning.effort if self.reasoning else None,
            self.reasoning.enabled if self.reasoning else None,
            self.think,
            self.enable_thinking,
            self.thinking.type != "disabled" if isinstance(self.thinking, Thinking) else self.thinking,
        )
        return next((each for each in asked if each not in (None, "")), None)

    def chat(self) -> Request:
        if not self.add_generation_prompt and not self.continue_final_message:
            problem = "add_generation_prompt can be false only with continue_final_message."
            raise OptionError("add_generation_prompt", problem, "Set that too, or leave this out.")
        return Request(
            [message.message() for message in self.messages],
            tools=[tool.tool() for tool in self.tools],
            template_options=thinking_options(self._think()) | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(OpenAiBody, TemplateBody):
    """Asks for the next message of a chat."""

    lacking: ClassVar = {
        **OpenAiBody.lacking,
        "add_special_tokens": [False],  # the template writes them
        "audio": [],
        "echo": [False],
        "best_of": [1],
        "modalities": [["text"]],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "web_search_options": [],
        "suffix": [""],
    }
    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True

    def order(self) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs", "top_logprobs needs logprobs.", "Set logprobs to true.")
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        choice = self.tool_choice
        allowed = choice.allowed() if choice else AllowedTools(mode="auto")
        chat = self.chat()
        tools = offered(chat.tools, None if allowed.tools is None else [tool.function.name for tool in allowed.tools])
        request = replace(
            chat,
            sampling=self.sampling(self.top_logprobs if self.logprobs else None, **limit),
            json_schema=self.response_format.rules(),
            tools=[] if allowed.mode == "none" else tools,
            tool_choice="required" if allowed.mode == "required" else "auto",
            parallel_tool_calls=self.parallel_tool_calls and not (choice and choice.type == "function"),
        )
        return Order([request], self.stream, self.n, hints=self.hints)
