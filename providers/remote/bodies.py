"""A request as OpenAI's API takes it. Servers ignore the options that they lack, so we refuse those for them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import cast

from llama_wizard.errors import OptionError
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
}
_OPENAI = _EVERYWHERE | {"logit_bias", "echo", "tool_choice", "parallel_tool_calls", "prompt"}
_LLAMA_CPP = _OPENAI - {"echo"} | {"top_k", "min_p", "ignore_eos", "chat_template_kwargs"}
_VLLM = _OPENAI | _LLAMA_CPP | {"repetition_penalty", "min_tokens", "stop_token_ids"}


@dataclass(frozen=True)
class Dialect:
    name: str
    options: frozenset[str] | None  # None for all. "prompt" stands for a prompt of token ids.
    only_in_chat: frozenset[str] = _CHAT


OURS = Dialect("llama-wizard", None)
OLLAMA = Dialect("Ollama", _EVERYWHERE, _CHAT | {"logprobs"})
OTHER = Dialect("this remote server", _OPENAI)
BY_OWNER = {
    "vllm": Dialect("vLLM", _VLLM, _CHAT - {"response_format"}),
    "llamacpp": Dialect("llama-server", _LLAMA_CPP),
}


def _given(values: Json) -> Json:
    return {key: value for key, value in values.items() if value is not False and value not in (None, "", (), [], {})}


def _message(message: Message) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    rest = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    return {"role": message.role, "content": message.content} | _given(rest | {"reasoning_content": message.reasoning})


def _tool(tool: Tool) -> Json:
    return {"type": "function", "function": _given(asdict(tool))}


def _response_format(schema: Json) -> Json:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _options(request: Request) -> Json:
    """Only those that ask for something."""
    variables = dict(request.template_options)
    options = _given(
        {option.name: getattr(request.sampling, option.name) for option in fields(Sampling)}
        | {
            "echo": request.echo,
            "response_format": None if request.json_schema is None else _response_format(request.json_schema),
            "tools": [_tool(tool) for tool in request.tools],
            "tool_choice": None if request.tool_choice == "auto" else request.tool_choice,
            "reasoning_effort": variables.pop("reasoning_effort", None),
            "chat_template_kwargs": variables,
        }
    )
    if request.tools and not request.parallel_tool_calls:
        options["parallel_tool_calls"] = False
    return options


def write_request(request: Request, model: str, dialect: Dialect) -> tuple[str, Json]:
    """The route and the body."""
    prompt, options = request.prompt, _options(request)
    is_chat = bool(prompt) and isinstance(prompt[0], Message)
    is_tokens = not is_chat and not isinstance(prompt, str)
    for option in [*options, *(["prompt"] if is_tokens else [])]:
        only_in_chat = not is_chat and option in dialect.only_in_chat
        if dialect.options is not None and (option not in dialect.options or only_in_chat):
            what = "a prompt of token ids" if option == "prompt" else option
            raise OptionError(option, f"We can't count on {dialect.name} to honour {what}.", "Leave it out.")
    body = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **options}
    if not is_chat:
        if "max_tokens" not in options:
            raise OptionError(
                "max_tokens", "A remote server cuts a text completion short by default.", "Set max_tokens."
            )
        return "/completions", body | {"prompt": list(prompt) if is_tokens else prompt}
    if request.echo:
        raise OptionError("echo", "A remote server can't echo a chat.", "Leave it out.")
    if "logprobs" in options:
        body |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    return "/chat/completions", body | {"messages": [_message(each) for each in cast(Sequence[Message], prompt)]}
