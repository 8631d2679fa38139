"""Tells from file names which container holds a model's weights."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llama_wizard.checkpoint.gguf_tensors import is_gguf_view, view_files, view_tensors
from llama_wizard.checkpoint.meta import PARAMS_FILE, config_from_params
from llama_wizard.checkpoint.stored import FETCH_AGAIN, StoredTensor, by_name, read_header
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ORIGINAL = "original"  # where Meta's layout lies, in a repository that has both

_BEST_FIRST = (WHOLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
_NOT_A_WHOLE_MODEL = re.compile(r"-\d+-of-\d+\.|^adapter_|^consolidated")
_META_SHARD = re.compile(r"consolidated\.(\d{2,3})\.pth")


def no_weights_error(model: str, filenames: Collection[str]) -> BadInputError:
    if ADAPTER_CONFIG_FILE in filenames:
        return BadInputError(f"{model} is an adapter, not a model.", f"Give its base model, with `--adapter {model}`.")
    if any(name.lower().endswith(".gguf") for name in filenames):
        return BadInputError(
            f"The GGUF files of {model} are no whole language model.",
            "Choose a copy that has the model's own file, with all its parts.",
        )
    return BadInputError(
        f"{model} has no {WHOLE_FILE}, pytorch_model.bin or consolidated.00.pth, and no index of shards.",
        "Give a model in the transformers format or in Meta's original one.",
    )


def weight_names(filenames: Collection[str]) -> list[str]:
    """The files in a listing that hold the weights, or the one that indexes them. Empty if there are none."""
    if best := next((name for name in _BEST_FIRST if name in filenames), None):
        return [best]
    for prefix in ("", f"{ORIGINAL}/"):
        shards = [_META_SHARD.fullmatch(name.removeprefix(prefix)) for name in filenames if name.startswith(prefix)]
        if ranks := [int(shard[1]) for shard in shards if shard]:
            return [f"{prefix}consolidated.{rank:02}.pth" for rank in range(max(ranks) + 1)]
    # AutoGPTQ names its one file after the settings.
    others = [name for name in filenames if name.endswith(".safetensors") and "/" not in name]
    return others if len(others) == 1 and not _NOT_A_WHOLE_MODEL.search(others[0]) else []


def list_folder(folder: Path) -> list[str]:
    """The names in a folder and in its original/. Empty if it can't be read."""
    names = []
    for prefix in ("", f"{ORIGINAL}/"):
        try:
            names += [prefix + name for name in os.listdir(folder / prefix)]  # noqa: PTH208
        except (OSError, ValueError):
            continue
    return names


def is_model_folder(folder: Path) -> bool:
    """Whether it holds a model's or an adapter's settings."""
    markers = {CONFIG_FILE, ADAPTER_CONFIG_FILE, PARAMS_FILE, f"{ORIGINAL}/{PARAMS_FILE}"}
    return not markers.isdisjoint(list_folder(folder))


def shard_names(index: Path) -> list[str]:
    weight_map = read_model_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
        raise BadInputError(f"{index} does not list weight files in its own folder.", FETCH_AGAIN)
    return sorted(set(names))


def weight_files(folder: Path, names: list[str] | None = None) -> list[Path]:
    """The files that hold the weights, whether or not they are there. `names` is from `weight_names`."""
    if is_gguf_view(folder):
        return view_files(folder)
    names = names or weight_names(list_folder(folder)) or [WHOLE_FILE]
    return [folder / name for name in (shard_names(folder / names[0]) if names[0].endswith(".json") else names)]


def meta_folder(folder: Path) -> Path | None:
    """Where params.json lies, if the model is to be read in Meta's layout."""
    filenames = list_folder(folder)
    if names := weight_names(filenames):
        return (folder / names[0]).parent if names[0].endswith(".pth") else None
    places = [name for name in (PARAMS_FILE, f"{ORIGINAL}/{PARAMS_FILE}") if name in filenames]
    return (folder / places[0]).parent if places and CONFIG_FILE not in filenames else None


def read_config(folder: Path, model: str) -> dict[str, Any]:
    """config.json, or what it would say of a model in Meta's layout."""
    if original := meta_folder(folder):
        return config_from_params(read_model_json(original / PARAMS_FILE), model)
    return read_model_json(folder / CONFIG_FILE)


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """The tensors in a model's files. Empty for pickles, which only torch can open."""
    if is_gguf_view(folder):
        return view_tensors(folder)
    if not weight_names(filenames := list_folder(folder)):
        raise no_weights_error(str(folder), filenames)
    files = [file for file in weight_files(folder) if file.suffix == ".safetensors"]
    return by_name([tensor for file in files for tensor in read_header(file)])
