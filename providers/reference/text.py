"""A model's tokenizer, chat template, end tokens and sampling defaults."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json
from llama_wizard.generation import Message, Sampling
from llama_wizard.providers.reference.tokenizer import load_tokenizer

# For a model whose generation_config.json says nothing about sampling.
FALLBACK_TEMPERATURE = 0.7

_SAMPLING_KEYS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
}


class _GenerationTag(Extension):
    """Templates mark the assistant's part with {% generation %}, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_from_template(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _token_ids(value: object) -> set[int]:
    return {item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)}


def _sampling_defaults(generation: dict[str, Any], source: Path) -> Sampling:
    try:
        values: dict[str, Any] = {
            key: kind(generation[key]) for key, kind in _SAMPLING_KEYS.items() if generation.get(key) is not None
        }
        if generation.get("do_sample") is False:
            values["temperature"] = 0.0
        values.setdefault("temperature", 1.0 if generation.get("do_sample") else FALLBACK_TEMPERATURE)
        return Sampling(**values)
    except (BadInputError, TypeError, ValueError, OverflowError) as error:
        raise BadInputError(f"{source} has a bad sampling setting: {error}", "Correct it there.") from error


class ModelText:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.tokenizer = load_tokenizer(folder)
        self._config = read_model_json(folder / "tokenizer_config.json", required=False)
        self._special: dict[str, str] = {}
        for key, value in (read_model_json(folder / "special_tokens_map.json", required=False) | self._config).items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                self._special[key] = content

        generation = read_model_json(folder / "generation_config.json", required=False)
        self.defaults = _sampling_defaults(generation, folder / "generation_config.json")
        self.end_tokens = frozenset(
            _token_ids(generation.get("eos_token_id"))
            | _token_ids(read_model_json(folder / "config.json").get("eos_token_id"))
            | _token_ids(self.tokenizer.token_to_id(self._special.get("eos_token", "")))
        )

    @cached_property
    def _template_source(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").exists():
            return file.read_text("utf-8", "replace")
        source = self._config.get("chat_template")
        if isinstance(source, list):
            named = {item.get("name"): item.get("template") for item in source if isinstance(item, dict)}
            source = named.get("default")
        return source if isinstance(source, str) else None

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    @cached_property
    def _template(self) -> jinja2.Template:
        # A template is a stranger's code. These settings are the ones that its author tested with.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {
            "raise_exception": _raise_from_template,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        return sandbox.from_string(self._template_source or "", globals=helpers)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadInputError("The prompt is not valid Unicode.", "Send it as UTF-8 text.") from error
        # The batch form releases the interpreter's lock, so a long prompt stalls no other stream.
        return list(self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """A base model has no template: it continues the messages' text, joined as it is."""
        if not self.has_chat_template:
            return self.encode("".join(m.content + ("\n\n" if m.role == "system" else "") for m in messages))
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            text = self._template.render(
                messages=turns, add_generation_prompt=True, tools=None, documents=None, **self._special
            )
        except Exception as error:  # a template can raise whatever its expressions do
            raise BadInputError(
                f"The model's chat template refused these messages: {error}", "Check their roles and order."
            ) from error
        return self.encode(text, add_special_tokens=False)  # the template writes its own

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def token_text(self, token: int) -> str:
        # After another token, since some decoders drop the space that starts a text.
        once, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return f" {once}" if twice == f"{once} {once}" else str(once)
