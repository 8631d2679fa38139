"""A model's tokenizer, chat templates, end tokens and sampling defaults."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from llama_wizard.errors import BadInputError, OptionError
from llama_wizard.generation import Message, Sampling
from llama_wizard.providers.reference.text.chat.template import ChatTemplate
from llama_wizard.providers.reference.text.files import open_text_files
from llama_wizard.providers.reference.text.infill import infill_marks
from llama_wizard.providers.reference.text.own_settings import read_own_settings
from llama_wizard.providers.reference.text.tokenizer import read_tokenizer, tokens_by_role
from llama_wizard.providers.reference.text.unicode import well_formed
from llama_wizard.providers.reference.text.vocabularies.byte_level import bytes_of
from llama_wizard.providers.reference.text.windows import WINDOW, encode_in_windows
from llama_wizard.text_files import DEFAULT_TEMPLATE, GENERATION_CONFIG, OWN_SETTINGS, token_ids

# For a model whose generation_config.json says nothing about sampling.
FALLBACK_TEMPERATURE = 0.7

_SYSTEM_ROLES = ("system", "developer")
_SAMPLING_KEYS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
}


def _sampling_defaults(generation: dict[str, Any], source: Path | None) -> Sampling:
    try:
        values: dict[str, Any] = {
            key: kind(generation[key]) for key, kind in _SAMPLING_KEYS.items() if generation.get(key) is not None
        }
        if generation.get("do_sample") is False:
            values["temperature"] = 0.0
        values.setdefault("temperature", 1.0 if generation.get("do_sample") else FALLBACK_TEMPERATURE)
        return Sampling(**values, **generation.get(OWN_SETTINGS, {}).get("sampling", {}))
    except (BadInputError, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise BadInputError(f"{source} has a bad sampling setting: {error}", "Correct it there.") from error


def _stop_strings(generation: dict[str, Any]) -> tuple[str, ...]:
    listed = generation.get("stop_strings")
    return tuple(stop for stop in (listed if isinstance(listed, list) else [listed]) if stop and isinstance(stop, str))


class ModelText:
    """All that a model's text files say, with its adapter's laid over them."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        self._files = open_text_files(folder, adapter)
        self.tokenizer = read_tokenizer(self._files)
        self._generation = self._files.settings(GENERATION_CONFIG)
        self.defaults = _sampling_defaults(self._generation, self._files.path(GENERATION_CONFIG))
        self.stop_strings = _stop_strings(self._generation)
        self._own = read_own_settings(self._generation, self._files.path(GENERATION_CONFIG))
        self._roles = tokens_by_role(self._files)
        self._templates = {
            name: ChatTemplate(source, self._roles, lambda text: text in self.added_tokens)
            for name, source in self._files.templates().items()
        }
        self._token_texts: dict[int, str] = {}

    @property
    def has_chat_template(self) -> bool:
        return DEFAULT_TEMPLATE in self._templates

    def template(self, for_tools: bool = False) -> ChatTemplate | None:
        return (self._templates.get("tool_use") if for_tools else None) or self._templates.get(DEFAULT_TEMPLATE)

    @property
    def thinks(self) -> bool:
        """Whether the template knows marks for reasoning."""
        template = self.template()
        return template is not None and template.fault is None and template.thinks

    def warnings(self) -> list[str]:
        """What to tell the user at start-up."""
        warnings = list(self._own.warnings)
        template = self.template()
        if fault := template.fault if template else self._own.chat_fault:
            warnings.append(f"{fault} Chats will be refused.")
        elif template is None:
            warnings.append("This model has no chat template, so it continues a chat's text and may not answer it.")
        return warnings

    def whole_chat(self, messages: Sequence[Message]) -> list[Message]:
        """With the system prompt and the opening messages that an Ollama model brings."""
        if self._own.chat_fault and not self.has_chat_template:
            fix = "Use a copy of the model from Hugging Face, which has a Jinja template."
            raise OptionError("messages", self._own.chat_fault, fix)
        system = list(takewhile(lambda message: message.role in _SYSTEM_ROLES, messages))
        rest = messages[len(system) :]
        if self._own.system and all(message.role not in _SYSTEM_ROLES for message in messages):
            system = [Message("system", self._own.system)]
        return [*system, *self._own.messages, *rest]

    @cached_property
    def infill_marks(self) -> tuple[str, ...] | None:
        """The tokens for filling in the middle, if the model has any."""
        return infill_marks(self.added_tokens, self._own.infill_marks)

    def shares_vocabulary(self, other: "ModelText") -> bool:
        """Added tokens don't count, since sizes of one family differ in them."""
        added = self.added_tokens.keys() | other.added_tokens.keys()
        ours, theirs = (
            {token: id for token, id in each.tokenizer.get_vocab().items() if token not in added}
            for each in (self, other)
        )
        return ours == theirs

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, special or not."""
        return {token.content: id for id, token in self.tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The added tokens that decoding leaves out."""
        return {id: token.content for id, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}

    def _end_of_turn(self) -> int | None:
        """The token that the template writes after an answer. A fine-tune's other files often fail to list it."""
        template = self.template()
        following = template.after_an_answer() if template and not template.fault else ""
        # Some vocabularies add ordinary words too, which must not end an answer.
        marks = [text for text in self.added_tokens if following.startswith(text)]
        marks = [text for text in marks if self.added_tokens[text] in self.special_tokens or text.startswith("<")]
        return self.added_tokens[max(marks, key=len)] if marks else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        config = self._files.settings("config.json")
        inner = config.get("text_config")
        listing = (self._generation, config, inner if isinstance(inner, dict) else {})
        ids = [id for settings in listing for id in token_ids(settings.get("eos_token_id"))]
        # A stop string that is a special token never shows in the decoded text.
        ids += [id for id, text in self.special_tokens.items() if text in self.stop_strings]
        ids += token_ids([self.tokenizer.token_to_id(self._roles.get("eos_token", "")), self._end_of_turn()])
        return frozenset(ids)

    def _added_around_a_text(self) -> tuple[list[int], list[int]]:
        sample = self.tokenizer.encode("a")
        leading = len(list(takewhile(bool, sample.special_tokens_mask)))
        trailing = len(list(takewhile(bool, reversed(sample.special_tokens_mask[leading:]))))
        return sample.ids[:leading], sample.ids[len(sample.ids) - trailing :]

    def encode(self, text: str, add_special_tokens: bool = True, enough: int | None = None) -> list[int]:
        """With `enough`, it may stop once it has more tokens than that."""
        text = well_formed(text)
        if len(text) <= WINDOW:
            # The batch form releases the interpreter's lock, so a long prompt stalls no other stream.
            return list(self.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        ids, trailing = self._added_around_a_text() if add_special_tokens else ([], [])
        shared: dict[int, int] = {}  # one object for each id makes a list of millions a fifth of the size
        for part in encode_in_windows(self.tokenizer, text):
            ids += map(shared.setdefault, part, part)
            if enough is not None and len(ids) > enough:
                break
        ids += trailing
        return ids

    def decode(self, tokens: Sequence[int], keep: Collection[str] = ()) -> str:
        """Leaves out special tokens, except those in `keep`."""
        if keep:
            special = self.special_tokens
            tokens = [token for token in tokens if token not in special or special[token] in keep]
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=not keep))

    def token_text(self, token: int) -> str:
        if token not in self._token_texts:
            # Some decoders drop the space that starts a text. Decoding the token twice over shows that.
            once, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
            self._token_texts[token] = f" {once}" if twice == f"{once} {once}" else str(once)
        return self._token_texts[token]

    def token_bytes(self, token: int) -> bytes | None:
        """The bytes of a token that holds only part of a character."""
        spelling = self.tokenizer.id_to_token(token) or ""
        if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(fallback[1])
        return bytes_of(spelling)
