"""A checkpoint's tensors, known from headers alone."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.schemes import FloatFormat

FLOAT_FORMATS: dict[str, FloatFormat] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
# By safetensors' name for a type: its size, and torch's name for it.
TYPES = {
    "BOOL": (1, "bool"),
    "U8": (1, "uint8"),
    "I8": (1, "int8"),
    "I16": (2, "int16"),
    "I32": (4, "int32"),
    "I64": (8, "int64"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (1, "float8_e4m3fnuz"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "F32": (4, "float32"),
    "F64": (8, "float64"),
}
FETCH_AGAIN = "Run `llama pull MODEL` to repair a download, or copy the model again."

_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies, with its type and shape."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in a safetensors file
    size: int
    index: int | None = None  # if set, it is only this entry along the first axis of the tensor with that name
    transposed: bool = False  # that entry lies in the file with its two axes swapped

    def entry(self, index: int) -> "StoredTensor":
        """One expert's part of a tensor that holds them all."""
        size = self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size, size=size, index=index)

    def for_expert(self, index: int) -> "StoredTensor":
        """The same view of another entry. A tensor that all the experts share is returned as it is."""
        if self.index is None:
            return self
        return replace(self, offset=self.offset + (index - self.index) * self.size, index=index)

    def refuse(self, fault: str, fix: str = FETCH_AGAIN) -> BadInputError:
        entry = "" if self.index is None else f"[{self.index}]"
        return BadInputError(f"In {self.file}, {self.name}{entry} {fault}.", fix)


def read_start(file: Path, count: int) -> bytes:
    """The first bytes of a weight file, if it is readable and no stand-in for one."""
    try:
        with file.open("rb") as stream:
            start = stream.read(count)
    except OSError as error:
        raise BadInputError(f"Can't read {file}: {describe_os_error(error)}.", FETCH_AGAIN) from error
    if start.startswith(b"version "):
        raise BadInputError(f"{file} is a Git LFS pointer, not the real file.", "Run `git lfs pull` in its folder.")
    return start


def read_header(file: Path) -> list[StoredTensor]:
    length = int.from_bytes(read_start(file, 8), "little")
    header = read_start(file, 8 + length)[8:] if length <= _LARGEST_HEADER else b""
    return parse_header(header, file, file.stat().st_size)


def parse_header(header: bytes, file: Path, file_size: int) -> list[StoredTensor]:
    """`header` is the JSON that follows a safetensors file's first 8 bytes."""
    start = 8 + len(header)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = []
        for name, entry in entries.items():
            first, end = map(int, entry["data_offsets"])
            shape = tuple(map(int, entry["shape"]))
            tensors.append(StoredTensor(name, file, str(entry["dtype"]), shape, start + first, end - first))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInputError(f"{file} has no valid safetensors header.", FETCH_AGAIN) from error
    for tensor in tensors:
        if tensor.offset < start or tensor.offset + tensor.size > file_size:
            raise BadInputError(f"{file} is cut short: {tensor.name} lies outside it.", FETCH_AGAIN)
        misfits = tensor.dtype in TYPES and tensor.size != math.prod(tensor.shape) * TYPES[tensor.dtype][0]
        if misfits or min(tensor.shape, default=0) < 0:
            raise tensor.refuse("has a size that does not fit its shape")
    return tensors


def by_name(tensors: list[StoredTensor]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (first := found.setdefault(tensor.name, tensor)) is not tensor:
            raise tensor.refuse(f"repeats a tensor of {first.file.name}")
    return found


def stored_format(tensors: dict[str, StoredTensor]) -> FloatFormat:
    """The precision in which most of the unquantized weights are stored."""
    sizes = {
        format: sum(tensor.size for tensor in tensors.values() if tensor.dtype == dtype)
        for dtype, format in FLOAT_FORMATS.items()
    }
    return max(sizes, key=lambda format: sizes[format])
