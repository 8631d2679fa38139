"""What a GGUF or an Ollama Modelfile says and transformers has no key for. It lies in generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_wizard.errors import BadInputError
from llama_wizard.generation import Message
from llama_wizard.text_files import OWN_SETTINGS


@dataclass(frozen=True)
class OwnSettings:
    """All are empty for a model that came from neither."""

    system: str  # the system prompt of a chat that has none
    messages: tuple[Message, ...]  # an opening that every chat follows
    infill_marks: tuple[str, ...]
    warnings: tuple[str, ...]
    chat_fault: str  # why it has no chat template, though it is a chat model


def read_own_settings(generation: dict[str, Any], source: Path | None) -> OwnSettings:
    try:
        own = generation.get(OWN_SETTINGS, {})
        marks = tuple(map(str, own.get("infill_marks", ())))
        if len(marks) not in (0, 3):
            raise ValueError("infill_marks must be three tokens")
        return OwnSettings(
            system=str(own.get("system", "")),
            messages=tuple(Message(str(each["role"]), str(each["content"])) for each in own.get("messages", ())),
            infill_marks=marks,
            warnings=tuple(map(str, own.get("warnings", ()))),
            chat_fault=str(own.get("chat_fault", "")),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadInputError(f"{source} has a bad {OWN_SETTINGS} section: {error}", "Correct it there.") from error
