"""The settings that point each editor, agent or chat page at a server of ours."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llama_wizard.distributions.file.yaml_text import write_document
from llama_wizard.generation import Json

_PROVIDER = "llama-wizard"
_NO_KEY = "none"  # for a tool that insists on a key, which our server then ignores
_LONGEST_ANSWER = 8192


@dataclass(frozen=True)
class Connection:
    """A server, and the model that a tool should use."""

    url: str  # without /v1
    model: str
    context: int | None
    key_variable: str | None  # settings name the variable, and never hold the key

    @property
    def longest_answer(self) -> int:
        """Tools set this much of the context aside, so it must leave them room for a prompt."""
        return min((self.context or 4 * _LONGEST_ANSWER) // 4, _LONGEST_ANSWER)


@dataclass(frozen=True)
class ClientTool:
    """A program that can use our server."""

    title: str
    place: str  # where the settings go
    least_context: int  # with less, its own instructions leave little room for work
    settings: Callable[[Connection], str]
    key_advice: str = "Export {} wherever it runs."


def _toml(fields: Json) -> list[str]:
    """TOML reads JSON's strings and numbers."""
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items() if value is not None]


def _codex(to: Connection) -> str:
    top = {"model": to.model, "model_provider": _PROVIDER, "model_context_window": to.context, "web_search": "disabled"}
    provider = {"name": _PROVIDER, "base_url": f"{to.url}/v1", "wire_api": "responses", "env_key": to.key_variable}
    return "\n".join([*_toml(top), "", f"[model_providers.{_PROVIDER}]", *_toml(provider)])


def _exports(variables: Mapping[str, object], key_name: str, to: Connection) -> str:
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items() if value is not None]
    key = f'"${to.key_variable}"' if to.key_variable else _NO_KEY
    return "\n".join([*lines, f"export {key_name}={key}"])


def _claude(to: Connection) -> str:
    # It picks a model by its size for some tasks, so every size must name ours.
    sizes = {f"ANTHROPIC_DEFAULT_{size}_MODEL": to.model for size in ("OPUS", "SONNET", "HAIKU")}
    variables = {
        "ANTHROPIC_BASE_URL": to.url,
        "ANTHROPIC_MODEL": to.model,
        **sizes,
        "CLAUDE_CODE_SUBAGENT_MODEL": to.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": to.context,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,  # it changes with each request, which would defeat the prefix cache
        "ANTHROPIC_API_KEY": "",
    }
    return _exports(variables, "ANTHROPIC_AUTH_TOKEN", to)


def _opencode(to: Connection) -> str:
    key = {"apiKey": f"{{env:{to.key_variable}}}"} if to.key_variable else {}
    limit = {"limit": {"context": to.context, "output": to.longest_answer}} if to.context else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        "options": {"baseURL": f"{to.url}/v1", **key},
        "models": {to.model: {"name": to.model, **limit}},
    }
    schema = "https://opencode.ai/config.json"
    return json.dumps(
        {"$schema": schema, "model": f"{_PROVIDER}/{to.model}", "provider": {_PROVIDER: provider}}, indent=2
    )


def _continue(to: Connection) -> str:
    model: Json = {
        "name": to.model,
        "provider": "openai",
        "model": to.model,
        "apiBase": f"{to.url}/v1",
        "apiKey": f"${{{{ secrets.{to.key_variable} }}}}" if to.key_variable else _NO_KEY,
        "roles": ["chat", "edit", "apply"],
        "capabilities": ["tool_use"],
    }
    if to.context:
        model["defaultCompletionOptions"] = {"contextLength": to.context, "maxTokens": to.longest_answer}
    return write_document({"name": _PROVIDER, "version": "1.0.0", "schema": "v1", "models": [model]}).rstrip()


def _open_webui(to: Connection) -> str:
    return _exports({"OPENAI_API_BASE_URL": f"{to.url}/v1"}, "OPENAI_API_KEY", to)


TOOLS = {
    "codex": ClientTool("Codex", "Put this at the top of ~/.codex/config.toml.", 16 * 1024, _codex),
    "claude": ClientTool("Claude Code", "Run this in the shell where you start `claude`.", 64 * 1024, _claude),
    "opencode": ClientTool("opencode", "Put this in ~/.config/opencode/opencode.json.", 64 * 1024, _opencode),
    "continue": ClientTool(
        "Continue", "Put this in ~/.continue/config.yaml.", 8 * 1024, _continue, "Set {} in ~/.continue/.env."
    ),
    "open-webui": ClientTool(
        "Open WebUI",
        "Set these before its first start, or enter them under Admin Settings, Connections. In Docker, add "
        "`--network=host` on Linux, and elsewhere write host.docker.internal for 127.0.0.1.",
        4 * 1024,
        _open_webui,
    ),
}
ALIASES = {"claude_code": "claude", "openwebui": "open_webui"}
