"""A request as OpenAI's API takes it.

Most servers ignore an option that they lack. So that none is lost silently, we refuse those that a server is not
known to take.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import cast

from llama_wizard.errors import BadInputError, ContextLengthError, OptionError
from llama_wizard.generation import Json, Message, Request, Sampling, Tool

_CHAT = frozenset({"tools", "response_format", "reasoning_effort"})  # not in OpenAI's text completions
_EVERYWHERE = _CHAT | {
    "logprobs",
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "max_tokens",
    "stop",
    "parallel_tool_calls",  # Ollama ignores it, but the provider also drops any call after the first
}
_OPENAI = _EVERYWHERE | {"logit_bias", "echo", "tool_choice", "prompt"}
_LLAMA_CPP = _OPENAI - {"echo"} | {"top_k", "min_p", "ignore_eos", "chat_template_kwargs"}
_VLLM = _OPENAI | _LLAMA_CPP | {"repetition_penalty", "min_tokens", "stop_token_ids", "continue_final_message"}
# At these values an option is off, as it is on a server that lacks it.
_OFF = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,), "min_tokens": (0,), "beam_width": (1,)}
_TOO_MANY_TOKENS = re.compile(r"max_\w*tokens.{0,80}(too large|greater than|less than or equal|must be <=)")


@dataclass(frozen=True)
class Dialect:
    """What one kind of server takes of OpenAI's API and its extensions."""

    name: str
    options: frozenset[str] | None  # None for all. "prompt" stands for a prompt of token ids.
    only_in_chat: frozenset[str] = _CHAT
    reasoning_fields: tuple[str, ...] = ("reasoning_content",)  # where it reads an earlier answer's reasoning
    unlimited: Json | None = field(default=None, hash=False)  # lets a text completion run to the context's end

    def takes(self, option: str, is_chat: bool) -> bool:
        return self.options is None or (option in self.options and (is_chat or option not in self.only_in_chat))


OURS = Dialect("llama-wizard", None, unlimited={"max_tokens": -1})
OLLAMA = Dialect("Ollama", _EVERYWHERE | {"suffix"}, _CHAT | {"logprobs"}, ("reasoning",), unlimited={})
OTHER = Dialect("this remote server", _OPENAI)
BY_OWNER = {
    "vllm": Dialect(
        "vLLM", _VLLM, _CHAT - {"response_format"}, ("reasoning_content", "reasoning"), unlimited={"max_tokens": None}
    ),
    "llamacpp": Dialect("llama-server", _LLAMA_CPP, unlimited={"max_tokens": -1}),
}


def _given(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not False and value not in (None, "", (), [], {})}


def _message(message: Message, dialect: Dialect) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    rest = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    reasoning = dict.fromkeys(dialect.reasoning_fields, message.reasoning)
    return {"role": message.role, "content": message.content} | _given(rest | reasoning)


def _tool(tool: Tool, dialect: Dialect) -> Json:
    if tool.grammar and dialect is not OURS:
        problem = f"We can't count on {dialect.name} to hold {tool.name} to its grammar."
        raise OptionError("tools", problem, "Give the tool a JSON Schema instead.")
    return {"type": "function", "function": _given(vars(tool))}


def _response_format(schema: Json) -> Json:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _options(request: Request, dialect: Dialect) -> Json:
    """The options that ask for something, under their names in the body."""
    variables = dict(request.template_options)
    effort = variables.pop("reasoning_effort", None)
    if "enable_thinking" in variables and not dialect.takes("chat_template_kwargs", is_chat=True):
        effort = (effort or "medium") if variables.pop("enable_thinking") else "none"
    elif effort and dialect in BY_OWNER.values():  # these leave the template's own switch as it is
        variables.setdefault("enable_thinking", effort != "none")
        effort = None if effort == "none" else effort
    options = _given(
        {option.name: getattr(request.sampling, option.name) for option in fields(Sampling)}
        | {
            "echo": request.echo,
            "response_format": None if request.json_schema is None else _response_format(request.json_schema),
            "tools": [_tool(tool, dialect) for tool in request.tools],
            "tool_choice": None if request.tool_choice == "auto" else request.tool_choice,
            "reasoning_effort": effort,
            "chat_template_kwargs": variables,
            "continue_final_message": request.continue_final_message,
            "suffix": request.suffix,
        }
    )
    if request.tools and not request.parallel_tool_calls:
        options["parallel_tool_calls"] = False
    return options


def write_request(request: Request, model: str, dialect: Dialect) -> tuple[str, Json]:
    """The route and the body."""
    prompt = request.prompt
    is_chat = bool(prompt) and isinstance(prompt[0], Message)
    body: Json = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    for option, value in _options(request, dialect).items():
        if dialect.takes(option, is_chat):
            body[option] = value
        elif value not in _OFF.get(option, ()):
            raise OptionError(option, f"We can't count on {dialect.name} to honour {option}.", "Leave it out.")
    if is_chat:
        return "/chat/completions", _chat(request, body, dialect)

    if not isinstance(prompt, str) and not dialect.takes("prompt", is_chat):
        raise OptionError("prompt", f"We can't count on {dialect.name} to honour a prompt of token ids.", "Send text.")
    if "max_tokens" not in body:
        if dialect.unlimited is None:
            problem = "A remote server cuts a text completion short by default."
            raise OptionError("max_tokens", problem, "Set max_tokens.")
        body |= dialect.unlimited
    return "/completions", body | {"prompt": prompt if isinstance(prompt, str) else list(prompt)}


def _chat(request: Request, body: Json, dialect: Dialect) -> Json:
    for option in ("echo", "suffix"):
        if option in body:
            raise OptionError(option, f"A remote server takes {option} only with a text prompt.", "Leave it out.")
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    if request.continue_final_message:
        body["add_generation_prompt"] = False
    return body | {"messages": [_message(each, dialect) for each in cast(Sequence[Message], request.prompt)]}


def relaxed(body: Json, refusal: BadInputError, dialect: Dialect) -> Json | None:
    """The body to try next, if the server refused something that our own server would have let pass."""

    def without(option: str) -> Json:
        return {name: value for name, value in body.items() if name != option}

    said = f"{getattr(refusal, 'option', '')} {refusal}".lower()
    # Asking a model that doesn't think for reasoning asks for nothing.
    if "reasoning_effort" in body and ("reasoning_effort" in said or "does not support thinking" in said):
        return without("reasoning_effort")
    # max_tokens is a ceiling. If it is above the server's own, that one ends the answer sooner anyway.
    is_too_high = isinstance(refusal, ContextLengthError) or bool(_TOO_MANY_TOKENS.search(said))
    unlimited = {} if "messages" in body else dialect.unlimited
    if is_too_high and (body.get("max_tokens") or 0) > 0 and unlimited is not None:
        return without("max_tokens") | unlimited
    return None
