"""The catalogue, and the one reading of a model's name: folder, alias or Hub id."""

import functools
import os
import re
import unicodedata
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from llama_wizard import checkpoint
from llama_wizard.errors import BadInputError
from llama_wizard.files import expand, is_file, is_folder
from llama_wizard.schemes import FloatFormat
from llama_wizard.suggest import nearest

_HUB_PART = r"(?!.*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(rf"(?:https://huggingface\.co/|hf\.co/)?({_HUB_PART}/{_HUB_PART})/?", re.ASCII)
_PATH_START = re.compile(r"[/\\~.]|[A-Za-z]:[/\\]")
_WORD_OR_NUMBER = re.compile(r"[a-z]+|\d+")
# These are models of their own, though they are spelled nearly as one in the catalogue is.
_LOOKALIKES = ("mixtral", "ministral", "magistral", "mathstral", "llava", "smolvlm")
_LEAST_LIKENESS = 0.75


@dataclass(frozen=True)
class CatalogueEntry:
    """A well-known model, with enough of its config to plan it offline."""

    id: str
    config: dict[str, Any]  # the sizes from its config.json
    stored: FloatFormat = "bf16"
    chat: bool = True
    gated: bool = False
    aliases: tuple[str, ...] = ()  # Ollama's names for it
    good_for: str = ""
    copies: tuple[str, ...] = ()  # its publisher's quantized copies
    gguf: str = ""  # a GGUF copy at about 4 bits, as repository:TAG
    may_be_default: bool = False  # the wizard recommends one of these

    @property
    def context(self) -> int:
        return int(self.config.get("text_config", self.config)["max_position_embeddings"])

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


@functools.cache
def catalogue() -> tuple[CatalogueEntry, ...]:
    import yaml

    text = resources.files("llama_wizard.templates").joinpath("models.yaml").read_text()
    rows = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return tuple(
        CatalogueEntry(**row | {key: tuple(row.get(key, ())) for key in ("aliases", "copies")}) for row in rows
    )


def catalogue_entry(model: str) -> CatalogueEntry | None:
    return next((entry for entry in catalogue() if entry.id.lower() == model.lower()), None)


def _spelling(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower()).removeprefix("meta").removesuffix(":latest")


def _short_names() -> dict[str, str]:
    return {name: entry.id for entry in catalogue() for name in (entry.name, *entry.aliases)}


def is_local(model: str) -> bool:
    """Whether a resolved name is a folder."""
    return Path(model).is_absolute()


def _words(name: str) -> list[str]:
    plain = name.lower().removeprefix("meta").removesuffix(":latest").replace(".", "")
    return _WORD_OR_NUMBER.findall(plain)


def _is_misspelling(typed: list[str], known: list[str]) -> bool:
    """Only letters may be wrong. Another number, or one word more or fewer, names a different model."""

    def is_slip(word: str, wanted: str) -> bool:
        return word.isalpha() and word not in _LOOKALIKES and bool(nearest(word, [wanted], _LEAST_LIKENESS))

    return len(typed) == len(known) and all(
        word == wanted or is_slip(word, wanted) for word, wanted in zip(typed, known, strict=True)
    )


def did_you_mean(name: str) -> str:
    """The model that a name misspells, or else the sizes that the catalogue has of its family."""
    name = name.rpartition("/")[2]
    typed = _words(name)
    for short_name, hub_id in _short_names().items():
        if _is_misspelling(typed, _words(short_name)):
            return f"Did you mean {hub_id}? "
    family = name.lower().partition(":")[0]
    sizes = [short_name for short_name in _short_names() if short_name.startswith(f"{family}:")]
    return f"The catalogue has only {', '.join(sizes)} of that family. " if sizes else ""


def is_one_line(text: str) -> bool:
    """Unlike `str.isprintable`, allows the spaces and joiners that Japanese, French or Persian text has."""
    return all(unicodedata.category(character) not in ("Cc", "Cs", "Zl", "Zp") for character in text)


def _real_folder(path: str) -> str:
    real = os.path.realpath(path)
    if any(unicodedata.category(character) == "Cs" for character in real):
        raise BadInputError(
            f"The path {real!r} is not valid UTF-8, which the libraries that read models require.",
            "Rename that folder.",
        )
    return real


def resolve_model(name: str, relative_to: Path | None = None) -> str:
    """A Hub id or an absolute folder. Whether the model is really there is checked on use."""
    advice = "Give a Hub id such as owner/model, a model's folder, or a name from `llama models`."
    start = relative_to or Path.cwd()
    # A folder's name may have any character, even a space at its end. Elsewhere those are slips of the keyboard.
    if not name or not is_folder(str(start / expand(name))):
        name = name.strip()
        if not name or not is_one_line(name):
            raise BadInputError(f"{name!r} is not a model's name.", advice)
    path = str(start / expand(name))
    if is_file(path) and name.lower().endswith(".gguf"):
        raise checkpoint.gguf_error(name)
    if is_file(path):
        raise BadInputError(
            f"{name} is a file, and a model is a folder.",
            "Give the folder that holds config.json and model.safetensors.",
        )
    # A folder that only shares a model's name, such as an output folder, must not hide that model.
    if _PATH_START.match(name) or checkpoint.is_model_folder(Path(path)):
        return _real_folder(path)
    for short_name, hub_id in _short_names().items():
        if _spelling(short_name) == _spelling(name):
            return hub_id
    if match := _HUB_ID.fullmatch(name):
        entry = catalogue_entry(match[1])
        return entry.id if entry else match[1]
    if is_folder(path):
        return _real_folder(path)
    raise BadInputError(f"No model is called {name!r}.", did_you_mean(name) + advice)
