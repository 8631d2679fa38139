"""Turns a request's template options into the variables that one template knows."""

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json
from llama_wizard.providers.reference.text.chat.probes import QUESTION, attempt
from llama_wizard.providers.reference.text.chat.renderer import Renderer

# Clients send these whatever the model, so they are never refused for a template that lacks them.
THINKING_OPTIONS = frozenset({"reasoning_effort", "enable_thinking"})
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_CHANNEL_EFFORTS = ("low", "medium", "high")  # all that gpt-oss was trained with, though its template takes any word
_RESERVED = {"messages", "tools", "documents", "add_generation_prompt"}


def wants_thinking(options: Json) -> bool | None:
    """None if the request leaves it to the model."""
    if options.get("enable_thinking") is not None:
        return bool(options["enable_thinking"])
    if options.get("reasoning_effort") is not None:
        return bool(options["reasoning_effort"] != "none")
    return None


def _nearest_effort(renderer: Renderer, name: str, effort: object, has_channels: bool) -> Json:
    """Some templates refuse all but a few efforts."""
    if not isinstance(effort, str) or effort not in _EFFORTS:
        return {name: effort}
    known = _CHANNEL_EFFORTS if has_channels else _EFFORTS[effort != "none" :]
    nearest_first = sorted(known, key=lambda other: abs(_EFFORTS.index(other) - _EFFORTS.index(effort)))
    return next(({name: each} for each in nearest_first if attempt(renderer, [QUESTION], options={name: each})), {})


def template_variables(options: Json, renderer: Renderer, has_channels: bool) -> Json:
    known = renderer.sandbox.variables
    for name in options:
        if name in _RESERVED or name in renderer.special_tokens or name not in known | THINKING_OPTIONS:
            problem = f"This model's chat template has no setting {name}."
            raise OptionError("chat_template_kwargs", problem, "Leave it out.")
    variables = {name: value for name, value in options.items() if name != "reasoning_effort"}
    thinks = wants_thinking(options)
    if thinks is None:
        return variables
    implied: Json = {"enable_thinking": thinks, "thinking": thinks}
    if not thinks:
        implied["thinking_budget"] = 0
    effort = options.get("reasoning_effort") if thinks else "none"
    for name in known & {"reasoning_effort", "reasoning_strength"} if effort else ():
        implied |= _nearest_effort(renderer, name, effort, has_channels)
    return {name: value for name, value in implied.items() if name in known} | variables
