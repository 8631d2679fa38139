"""The tensors of a safetensors checkpoint, whole or sharded, read from headers alone."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.files import read_model_json
from llama_wizard.schemes import BITS, FloatFormat

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_FORMATS: dict[str, FloatFormat] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
FETCH_AGAIN = "Download or copy the model again."

_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def shard_names(index: Path) -> list[str]:
    weight_map = read_model_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise BadInputError(f"{index} does not list weight files in its own folder.", FETCH_AGAIN)
    return sorted(set(names))


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights, whether or not they are there."""
    if (folder / INDEX_FILE).exists() and not (folder / WHOLE_FILE).exists():
        return [folder / name for name in shard_names(folder / INDEX_FILE)]
    return [folder / WHOLE_FILE]


def require_safetensors(model: str, filenames: list[str]) -> None:
    if WHOLE_FILE in filenames or INDEX_FILE in filenames:
        return
    others = [name for name in filenames if name.endswith((".gguf", ".bin", ".pth"))]
    found = f" It has {others[0]}, a format that this version can't read." if others else ""
    raise BadInputError(
        f"{model} has no {WHOLE_FILE}.{found}",
        "Use a copy of the model in the Hugging Face safetensors format.",
    )


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    require_safetensors(str(folder), sorted(path.name for path in folder.iterdir()))
    return {tensor.name: tensor for file in weight_files(folder) for tensor in _read_header(file)}


def _read_header(file: Path) -> list[StoredTensor]:
    try:
        file_size = file.stat().st_size
        with file.open("rb") as stream:
            start = stream.read(8)
            length = int.from_bytes(start, "little")
            header = stream.read(length) if length <= _LARGEST_HEADER else b""
    except OSError as error:
        raise BadInputError(f"Can't read {file}: {describe_os_error(error)}.", FETCH_AGAIN) from error
    if start == b"version ":
        raise BadInputError(f"{file} is a Git LFS pointer, not the weights.", "Run `git lfs pull` in its folder.")
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = []
        for name, entry in entries.items():
            first, end = map(int, entry["data_offsets"])
            shape = tuple(map(int, entry["shape"]))
            tensors.append(StoredTensor(name, file, str(entry["dtype"]), shape, 8 + length + first, end - first))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInputError(f"{file} has no valid safetensors header.", FETCH_AGAIN) from error
    for tensor in tensors:
        if tensor.offset < 8 + length or tensor.offset + tensor.size > file_size:
            raise BadInputError(f"{file} is cut short: {tensor.name} lies outside it.", FETCH_AGAIN)
        format = FLOAT_FORMATS.get(tensor.dtype)
        if format and tensor.size * 8 != math.prod(tensor.shape) * BITS[format]:
            raise BadInputError(f"In {file}, the size of {tensor.name} does not fit its shape.", FETCH_AGAIN)
    return tensors


def stored_format(tensors: dict[str, StoredTensor]) -> FloatFormat:
    """The precision in which most of the weights are stored."""
    sizes = {
        format: sum(tensor.size for tensor in tensors.values() if tensor.dtype == dtype)
        for dtype, format in FLOAT_FORMATS.items()
    }
    return max(sizes, key=lambda format: sizes[format])
