"""A model's text files: its tokenizer, chat templates and generation settings.

The downloader, the reader and whatever copies a model all take their list from here.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from llama_wizard.checkpoint.containers import ORIGINAL, meta_folder
from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.files import read_model_json

TOKENIZER_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "tokenizer.model"  # Llama 3's has this name too, but is in tiktoken's format
TEKKEN_FILE = "tekken.json"
BPE_FILES = ("vocab.json", "merges.txt")
VOCABULARY_FILES = (TOKENIZER_FILE, SENTENCEPIECE_FILE, TEKKEN_FILE, *BPE_FILES)
_ORIGINAL_VOCABULARY = f"{ORIGINAL}/{SENTENCEPIECE_FILE}"

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
GENERATION_CONFIG = "generation_config.json"
# Our own key in generation_config.json. It holds what a GGUF or a Modelfile says and transformers has no key for.
OWN_SETTINGS = "llama_wizard"
_SETTINGS_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE, GENERATION_CONFIG)

TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"  # holds NAME.jinja for each template but the default one
_TEMPLATE_JSON = "chat_template.json"
_PROCESSOR_CONFIG = "processor_config.json"
DEFAULT_TEMPLATE = "default"

# We read no images, but other programs refuse a vision model that lacks these, and so one that we quantized.
_PROCESSOR_FILES = ("preprocessor_config.json", _PROCESSOR_CONFIG, "video_preprocessor_config.json")

_SMALL_FILES = (*_SETTINGS_FILES, TEMPLATE_FILE, _TEMPLATE_JSON, *_PROCESSOR_FILES)
# Glob patterns that match every text file in a model's folder.
PATTERNS = (*_SMALL_FILES, f"{TEMPLATE_FOLDER}/*.jinja", *VOCABULARY_FILES)


def has_vocabulary(filenames: Collection[str]) -> bool:
    """Whether a listing has a tokenizer in any of the forms that we read."""
    single_files = (TOKENIZER_FILE, SENTENCEPIECE_FILE, TEKKEN_FILE, _ORIGINAL_VOCABULARY)
    return any(name in filenames for name in single_files) or all(name in filenames for name in BPE_FILES)


def to_download(filenames: Collection[str]) -> list[str]:
    """The text files in a repository's listing. Beside tokenizer.json, no other vocabulary is needed."""
    if TOKENIZER_FILE in filenames:
        vocabulary = [TOKENIZER_FILE]
    elif SENTENCEPIECE_FILE in filenames:
        vocabulary = list(VOCABULARY_FILES)
    else:
        vocabulary = [*VOCABULARY_FILES, _ORIGINAL_VOCABULARY]
    templates = [name for name in filenames if Path(name).parent == Path(TEMPLATE_FOLDER) and name.endswith(".jinja")]
    return [name for name in (*_SMALL_FILES, *sorted(templates), *vocabulary) if name in filenames]


def _vocabulary_in(folder: Path) -> dict[str, Path]:
    files = {name: folder / name for name in VOCABULARY_FILES if (folder / name).exists()}
    if SENTENCEPIECE_FILE not in files and (original := meta_folder(folder)):
        # Meta's download script puts Llama 1's and 2's beside the folders of all the sizes.
        for place in (original, folder.resolve().parent):
            if (place / SENTENCEPIECE_FILE).exists():
                return files | {SENTENCEPIECE_FILE: place / SENTENCEPIECE_FILE}
    return files


def bundled_template(name: str) -> str:
    """One of our own chat templates, for models that bring none."""
    return resources.files("llama_wizard.templates").joinpath(f"chat/{name}.jinja").read_text("utf-8")


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", "replace")
    except OSError as error:
        problem = f"Can't read {path}: {describe_os_error(error)}."
        raise BadInputError(problem, "Download or copy the model again.") from error


def _listed_templates(settings: Mapping[str, Any]) -> dict[str, str]:
    """A JSON file's `chat_template` is one template, a list of named ones, or a map from names to templates."""
    listed = settings.get("chat_template")
    if isinstance(listed, list):
        listed = {str(item.get("name")): item.get("template") for item in listed if isinstance(item, dict)}
    elif not isinstance(listed, dict):
        listed = {DEFAULT_TEMPLATE: listed}
    return {name: source for name, source in listed.items() if isinstance(source, str) and source.strip()}


def _templates_in(folder: Path) -> dict[str, str]:
    """As in transformers, a .jinja file overrides the tokenizer's settings. The processor's are the last resort."""
    templates: dict[str, str] = {}
    for name in (_PROCESSOR_CONFIG, _TEMPLATE_JSON, TOKENIZER_CONFIG):
        templates |= _listed_templates(read_model_json(folder / name, required=False))
    files = {file.stem: file for file in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        files[DEFAULT_TEMPLATE] = folder / TEMPLATE_FILE
    sources = {name: _read_template(file) for name, file in files.items()}
    return templates | {name: source for name, source in sources.items() if source.strip()}


def token_ids(value: object) -> list[int]:
    """Settings such as `eos_token_id` hold one id, a list of them, or null."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)]


class TextFiles:
    """A model's text files, with those of its adapter, if it has one, laid over them.

    An adapter's vocabulary replaces the base's, and so do its templates. Its settings override the base's key by key,
    except that the end tokens of both count. `implied` holds the settings of files that the base lacks, by file name.
    """

    def __init__(
        self, folder: Path, adapter: Path | None = None, implied: Mapping[str, dict[str, Any]] | None = None
    ) -> None:
        self.folder = folder
        self.adapter = adapter
        self._implied = implied or {}
        self.vocabulary_folder = adapter if adapter and has_vocabulary(_vocabulary_in(adapter)) else folder
        self.vocabulary = _vocabulary_in(self.vocabulary_folder)

    def path(self, name: str) -> Path | None:
        """The topmost file of this name."""
        if name in VOCABULARY_FILES:
            return self.vocabulary.get(name)
        return next((place / name for place in (self.adapter, self.folder) if place and (place / name).exists()), None)

    def settings(self, name: str) -> dict[str, Any]:
        """What one of the JSON files holds. Empty if there is no such file."""
        base = read_model_json(self.folder / name) if (self.folder / name).exists() else self._implied.get(name, {})
        if self.adapter is None:
            return base
        own = read_model_json(self.adapter / name, required=False)
        if self.vocabulary_folder == self.adapter:
            # The base's lists of added tokens number them for the base's vocabulary.
            base = {} if name == ADDED_TOKENS_FILE else {k: v for k, v in base.items() if k != "added_tokens_decoder"}
        if name == TOKENIZER_CONFIG:
            # This file overrides the map of special tokens, but the base's must not override the adapter's map.
            own = read_model_json(self.adapter / SPECIAL_TOKENS_FILE, required=False) | own
        merged = base | own
        if name == GENERATION_CONFIG and "eos_token_id" in own:
            both = token_ids(own["eos_token_id"]) + token_ids(base.get("eos_token_id"))
            merged["eos_token_id"] = list(dict.fromkeys(both))
        return merged

    def templates(self) -> dict[str, str]:
        """The source of each chat template, by its name."""
        return (
            (_templates_in(self.adapter) if self.adapter else {})
            or _templates_in(self.folder)
            or _listed_templates(self._implied.get(TOKENIZER_CONFIG, {}))
        )

    def write(self, target: Path) -> None:
        """Writes them into a folder, where they read the same with no adapter. Files with no overlay are copied."""
        for name, source in self.vocabulary.items():
            shutil.copyfile(source, target / name)
        for name in (*_SETTINGS_FILES, *_PROCESSOR_FILES):
            if self.adapter is None and (self.folder / name).exists():
                shutil.copyfile(self.folder / name, target / name)
            elif settings := self.settings(name):
                kept = {key: value for key, value in settings.items() if key != "chat_template"}
                (target / name).write_text(json.dumps(kept, indent=2) + "\n", "utf-8")
        for name, template in self.templates().items():
            if name == DEFAULT_TEMPLATE:
                (target / TEMPLATE_FILE).write_text(template, "utf-8")
            elif name.isidentifier():  # the name comes from a stranger's file, and must not lead out of the folder
                (target / TEMPLATE_FOLDER).mkdir(exist_ok=True)
                (target / TEMPLATE_FOLDER / f"{name}.jinja").write_text(template, "utf-8")
