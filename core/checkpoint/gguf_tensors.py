"""A GGUF file's tensors under transformers' names, each with how to undo what llama.cpp's converter did to it.

`gguf/view.py` lists them in a folder that stands for the file.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from llama_wizard.checkpoint.stored import FETCH_AGAIN, StoredTensor
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_record

VIEW_FILE = "gguf.json"
EACH_EXPERT = "*"  # in the name of a tensor that holds all of a layer's experts, where an expert's number goes

Change = Literal["plus_one", "negative_exp"]  # what the converter did to each value


@dataclass(frozen=True)
class Swap:
    """An order of rows or columns. From `start`, the file has runs of [outer, inner, size] for [inner, outer, size]."""

    outer: int
    inner: int
    size: int = 1
    start: int = 0


@dataclass(frozen=True, kw_only=True)
class GgufTensor(StoredTensor):
    """Its `dtype` is GGML's name, and its bytes are whole rows of one of the file's tensors."""

    name_in_file: str
    row_swap: Swap | None = None
    column_swap: Swap | None = None
    change: Change | None = None

    def refuse(self, fault: str, fix: str = FETCH_AGAIN) -> BadInputError:
        return BadInputError(f"In {self.file}, {self.name_in_file} {fault}.", fix)

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value} | {"file": str(self.file)}


def is_gguf_view(folder: Path) -> bool:
    return (folder / VIEW_FILE).is_file()


def _read_view(folder: Path) -> dict[str, Any]:
    if not (record := read_record(folder / VIEW_FILE)):
        raise BadInputError(f"{folder / VIEW_FILE} is damaged.", "Give the GGUF file itself as the model.")
    return record


def view_files(folder: Path) -> list[Path]:
    """The GGUF file, or its parts."""
    return [Path(file) for file in _read_view(folder)["files"]]


def is_for_planning(folder: Path) -> bool:
    """Whether a view was made from headers alone. Its config then lacks the rotary factors, which are tensors."""
    return bool(_read_view(folder)["is_for_planning"])


def view_tensors(folder: Path) -> dict[str, StoredTensor]:
    """With a tensor for each expert."""
    tensors: dict[str, StoredTensor] = {}
    for fields in _read_view(folder)["tensors"]:
        swaps = {key: Swap(**fields[key]) for key in ("row_swap", "column_swap") if key in fields}
        tensor = GgufTensor(**fields | swaps | {"file": Path(fields["file"]), "shape": tuple(fields["shape"])})
        if EACH_EXPERT not in tensor.name:
            tensors[tensor.name] = tensor
            continue
        size = tensor.size // tensor.shape[0]
        for expert in range(tensor.shape[0]):
            name, offset = tensor.name.replace(EACH_EXPERT, str(expert)), tensor.offset + expert * size
            tensors[name] = replace(tensor, name=name, shape=tensor.shape[1:], offset=offset, size=size)
    return tensors
