"""The catalogue, and the one reading of a model's name: path, alias or Hub id."""

import functools
import os
import re
import unicodedata
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from llama_wizard import checkpoint, other_apps
from llama_wizard.errors import BadInputError
from llama_wizard.files import expand, is_file, is_folder
from llama_wizard.gguf import names as gguf_names
from llama_wizard.gguf.header import is_gguf, part_names
from llama_wizard.schemes import FloatFormat
from llama_wizard.suggest import nearest

_HUB_PART = r"(?![^/:]*(?:--|\.\.))\w(?:[\w.-]{0,94}\w)?"
_HUB_ADDRESS = r"(?:https://)?(?:huggingface|hf)\.co/"
_HUB_ID = re.compile(rf"(?:{_HUB_ADDRESS})?({_HUB_PART}/{_HUB_PART})/?(?::([^:]{{1,300}}))?", re.ASCII)
# The address of a file's page, or of its download.
_HUB_FILE = re.compile(
    rf"{_HUB_ADDRESS}({_HUB_PART}/{_HUB_PART})/(?:blob|resolve)/main/([^?]+\.gguf)(?:\?download=true)?", re.ASCII
)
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
    for_agents: bool = False  # and one of these for a coding agent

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
    """Whether a resolved name is a path."""
    return Path(model).is_absolute()


def split_tag(model: str) -> tuple[str, str]:
    """A resolved name's repository, and what it says after a colon of a GGUF file there, if anything."""
    repository, _, tag = (model, "", "") if is_local(model) else model.partition(":")
    return repository, tag


def shown_name(model: str) -> str:
    """A name that resolves to the same model. For one of Ollama's or LM Studio's, it is shorter than the path."""
    return (is_local(model) and other_apps.name_of(Path(model))) or model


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


def _in_utf8(path: str) -> str:
    if any(unicodedata.category(character) == "Cs" for character in path):
        raise BadInputError(
            f"The path {path!r} is not valid UTF-8, which the libraries that read models require.",
            "Rename it.",
        )
    return path


def _gguf_file(path: Path) -> str:
    """A split one goes by its first part. A link is not followed: in the Hub's cache only links name the parts."""
    return _in_utf8(os.path.join(os.path.realpath(path.parent), part_names(path.name)[0]))  # noqa: PTH118


def _folder(path: str) -> str:
    """A folder that holds one GGUF model stands for that file."""
    variants = gguf_names.variants_in_folder(Path(path))
    return _gguf_file(Path(path, variants[0].parts[0])) if len(variants) == 1 else _in_utf8(os.path.realpath(path))


def _file(name: str, path: Path) -> str:
    if other_apps.ollama.is_manifest(path):
        return _in_utf8(os.path.abspath(path))  # noqa: PTH100
    if is_gguf(path) or gguf_names.has_suffix(name):  # reading a damaged one says what is wrong with it
        return _gguf_file(path)
    raise BadInputError(
        f"{name} is not a GGUF file, and any other model is a folder.",
        "Give the folder that holds config.json and model.safetensors.",
    )


def _hub_model(name: str) -> str | None:
    if match := _HUB_FILE.fullmatch(name):
        return f"{match[1]}:{part_names(unquote(match[2]))[0]}"
    if not (match := _HUB_ID.fullmatch(name)):
        return None
    entry, tag = catalogue_entry(match[1]), match[2]
    repository = entry.id if entry else match[1]
    if not tag or tag.lower() == "latest":  # Ollama's clients add that
        return repository
    return f"{repository}:{part_names(tag)[0] if gguf_names.has_suffix(tag) else tag.upper()}"


def resolve_model(name: str, relative_to: Path | None = None) -> str:
    """A Hub id, with the tag of a GGUF file if it has one, or an absolute path. Whether it exists is checked on use.

    The path is of a folder, of a GGUF file, or of the manifest of one of Ollama's models.
    """
    advice = "Give a Hub id such as owner/model, a model's folder, a GGUF file, or a name from `llama models`."
    start = relative_to or Path.cwd()
    # A file's name may have any character, even a space at its end. Elsewhere those are slips of the keyboard.
    if not name or not (is_folder(str(start / expand(name))) or is_file(str(start / expand(name)))):
        name = name.strip()
        if not name or not is_one_line(name):
            raise BadInputError(f"{name!r} is not a model's name.", advice)
    path = str(start / expand(name))
    if is_file(path):
        return _file(name, Path(path))
    # A folder that only shares a model's name, such as an output folder, must not hide that model.
    if _PATH_START.match(name) or checkpoint.is_model_folder(Path(path)):
        return _folder(path)
    for short_name, hub_id in _short_names().items():
        if _spelling(short_name) == _spelling(name):
            return hub_id
    if gguf_names.variants_in_folder(Path(path)):
        return _folder(path)
    hub_model = _hub_model(name)
    # Ollama's own owner/model:tag is spelled as a Hub id with a tag is.
    if (hub_model is None or (":" in name and not gguf_names.is_tag(name.rpartition(":")[2]))) and (
        found := other_apps.find(name)
    ):
        return str(found.path)
    if gguf_names.has_suffix(name) and ":" not in name and not re.match(_HUB_ADDRESS, name):
        return _gguf_file(Path(path))
    if hub_model:
        return hub_model
    if is_folder(path):
        return _folder(path)
    raise BadInputError(f"No model is called {name!r}.", did_you_mean(name) + advice)
