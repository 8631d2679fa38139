"""A model's tokenizer, chat templates, end tokens and sampling defaults."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message, Sampling
from llama_wizard.providers.reference.text.chat_template import ChatTemplate
from llama_wizard.providers.reference.text.files import open_text_files
from llama_wizard.providers.reference.text.tokenizer import read_tokenizer

# For a model whose generation_config.json says nothing about sampling.
FALLBACK_TEMPERATURE = 0.7

_SAMPLING_KEYS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
}

# Byte-level tokenizers write a printable byte as its own character, and the others as those from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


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
    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self._files = files = open_text_files(folder, adapter)
        self.tokenizer = read_tokenizer(files)
        self._config = files.settings("tokenizer_config.json")
        self._special: dict[str, str] = {}
        for key, value in (files.settings("special_tokens_map.json") | self._config).items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                self._special[key] = content

        generation = files.settings("generation_config.json")
        self.defaults = _sampling_defaults(generation, folder / "generation_config.json")
        self.end_tokens = frozenset(
            _token_ids(generation.get("eos_token_id"))
            | _token_ids(files.settings("config.json").get("eos_token_id"))
            | _token_ids(self.tokenizer.token_to_id(self._special.get("eos_token", "")))
        )

    @cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        return {name: ChatTemplate(source, self._special) for name, source in self._files.templates().items()}

    def warnings(self) -> list[str]:
        """What to tell the user at start-up."""
        if self.has_chat_template:
            return []
        return ["This model has no chat template, so it continues a chat's text and may not answer it."]

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates

    def template(self, for_tools: bool = False) -> ChatTemplate | None:
        return (self._templates.get("tool_use") if for_tools else None) or self._templates.get("default")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {id: token.content for id, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadInputError("The prompt is not valid Unicode.", "Send it as UTF-8 text.") from error
        # The batch form releases the interpreter's lock, so a long prompt stalls no other stream.
        return list(self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if template := self.template():
            return self.encode(template.render(messages), add_special_tokens=False)  # the template writes its own
        return self.encode(joined(messages))

    def decode(self, tokens: Sequence[int], keep: Collection[str] = ()) -> str:
        """Leaves out special tokens, except those in `keep`."""
        if keep:
            special = self.special_tokens
            tokens = [token for token in tokens if token not in special or special[token] in keep]
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=not keep))

    def token_text(self, token: int) -> str:
        # After another token, since some decoders drop the space that starts a text.
        once, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return f" {once}" if twice == f"{once} {once}" else str(once)

    def token_bytes(self, token: int) -> bytes | None:
        """For a token that holds part of a character."""
        spelling = self.tokenizer.id_to_token(token) or ""
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(fallback[1])
        return bytes(_BYTE_OF[letter] for letter in spelling) if set(spelling) <= _BYTE_OF.keys() else None


def joined(messages: Sequence[Message]) -> str:
    """A base model has no template: it continues the messages' text, joined as it is."""
    return "".join(message.content + ("\n\n" if message.role == "system" else "") for message in messages)
