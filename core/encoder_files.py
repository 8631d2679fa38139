"""The files in which sentence-transformers describes an embedding or rerank model. Both kinds are called encoders."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llama_wizard.checkpoint import FETCH_AGAIN
from llama_wizard.checkpoint.containers import CONFIG_FILE
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json

Task = Literal["embed", "rerank"]

MODULES_FILE = "modules.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # the better one first
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")


@dataclass(frozen=True)
class Module:
    """One step from text to vector, such as Transformer, Pooling, Dense or Normalize."""

    kind: str
    folder: Path

    def settings(self) -> dict[str, Any]:
        return read_model_json(self.folder / CONFIG_FILE)


def settings_names(filenames: Collection[str]) -> list[str]:
    """The settings files in a repository's listing. modules.json comes last, so that having it means having all."""
    if MODULES_FILE not in filenames:
        return []
    own = [name for name in (TRANSFORMER_SETTINGS, MODEL_SETTINGS) if name in filenames]
    return [*filter(_MODULE_CONFIG.fullmatch, sorted(filenames)), *own, MODULES_FILE]


def module_weight_names(filenames: Collection[str]) -> list[str]:
    """The weights of the dense layers in a repository's listing."""
    folders = [name.partition("/")[0] for name in settings_names(filenames) if "/" in name]
    found = ([f"{folder}/{name}" for name in MODULE_WEIGHTS if f"{folder}/{name}" in filenames] for folder in folders)
    return [names[0] for names in found if names]


def read_modules(folder: Path) -> list[Module]:
    """In the order that they run. A module with code of its own keeps its whole name as its kind."""
    if not (path := folder / MODULES_FILE).exists():
        return []
    try:
        listed = [(str(entry["type"]), Path(entry["path"])) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, RecursionError, KeyError, TypeError) as error:
        raise BadInputError(f"{path} is not a list of modules, each with a type and a path.", FETCH_AGAIN) from error
    if any(place.is_absolute() or ".." in place.parts for _, place in listed):
        raise BadInputError(f"{path} names a module outside the model's folder.", FETCH_AGAIN)
    return [
        Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder / place)
        for kind, place in listed
    ]


def class_name(config: dict[str, Any]) -> str:
    """The class of transformers that saved the model."""
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def task_in(folder: Path) -> Task | None:
    """None for any other model, such as one that generates text."""
    config = read_model_json(folder / CONFIG_FILE, required=False)
    labels = config.get("id2label")
    has_one_label = len(labels) == 1 if isinstance(labels, dict) else config.get("num_labels") == 1
    if has_one_label and class_name(config).endswith("ForSequenceClassification"):
        return "rerank"
    return "embed" if any(module.kind == "Pooling" for module in read_modules(folder)) else None


def may_lack_modules(folder: Path) -> bool:
    """Whether it is a model with no head and no modules.json, as transformers leaves an embedding model in a cache."""
    name = class_name(read_model_json(folder / CONFIG_FILE, required=False))
    if not name.endswith("Model") or name.endswith("LMHeadModel"):
        return False
    return not (folder / MODULES_FILE).exists()


def lacks_module_weights(folder: Path) -> bool:
    dense = [module.folder for module in read_modules(folder) if module.kind == "Dense"]
    return not all(any((place / name).exists() for name in MODULE_WEIGHTS) for place in dense)
