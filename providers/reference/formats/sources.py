"""Reads tensors from safetensors files and from pickles, one at a time."""

import math
import mmap
import pickle
import warnings
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from llama_wizard.checkpoint.stored import FETCH_AGAIN, TYPES, StoredTensor, by_name, read_header, read_start
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.model.matrix import peak_of
from llama_wizard.providers.reference.model.pages import untouched

TORCH_TYPES: dict[str, torch.dtype] = {name: getattr(torch, torch_name) for name, (_, torch_name) in TYPES.items()}
TYPE_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


class Source(Protocol):
    """The tensors of a checkpoint, whatever its container."""

    @property
    def tensors(self) -> dict[str, StoredTensor]: ...

    def read(self, tensor: StoredTensor) -> Tensor:
        """For use at once. It must not be changed in place."""

    def map(self, tensor: StoredTensor) -> Tensor:
        """Where the container allows, only the parts in use take memory."""


def require_finite(values: Tensor, tensor: StoredTensor) -> Tensor:
    if values.numel() and values.is_floating_point() and not math.isfinite(peak_of(values)):
        raise tensor.refuse("holds NaN or infinity")
    return values


def in_shape_of(tensor: StoredTensor, values: Tensor) -> Tensor:
    """`values` are the tensor's, in the order in which the file holds them."""
    if tensor.transposed:
        return values.reshape(tensor.shape[::-1]).t().contiguous()
    return values.reshape(tensor.shape)


def read_bytes(tensor: StoredTensor) -> Tensor:
    """Read, not mapped, and into pages of its own: neither the file nor the heap keeps it resident."""
    raw = untouched((tensor.size,), torch.uint8, huge=True)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        if file.readinto(raw.numpy().data) != tensor.size:
            raise BadInputError(f"{tensor.file} was cut short while {tensor.name} was read.", FETCH_AGAIN)
    return raw


class SafetensorsSource:
    """Safetensors files, of which only the headers are read at first."""

    def __init__(self, files: list[Path]) -> None:
        self.tensors = by_name([tensor for file in files for tensor in read_header(file)])

    def _dtype(self, tensor: StoredTensor) -> torch.dtype:
        if tensor.dtype not in TORCH_TYPES:
            raise tensor.refuse(f"is {tensor.dtype}, which llama-wizard does not read", "Use the original model.")
        return TORCH_TYPES[tensor.dtype]

    def read(self, tensor: StoredTensor) -> Tensor:
        if not tensor.size:
            return torch.empty(tensor.shape, dtype=self._dtype(tensor))
        return in_shape_of(tensor, read_bytes(tensor).view(self._dtype(tensor)))

    def map(self, tensor: StoredTensor) -> Tensor:
        dtype = self._dtype(tensor)
        if tensor.offset % dtype.itemsize or not tensor.size:
            return self.read(tensor)
        skipped = tensor.offset % mmap.ALLOCATIONGRANULARITY
        with tensor.file.open("rb") as file:
            start = tensor.offset - skipped
            pages = mmap.mmap(file.fileno(), skipped + tensor.size, access=mmap.ACCESS_COPY, offset=start)
        return in_shape_of(tensor, torch.frombuffer(pages, dtype=dtype, offset=skipped))


def _unpickle(file: Path) -> dict[str, Tensor]:
    can_map = read_start(file, 8).startswith(b"PK")  # files from before torch 1.6 are no zip archives
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError as error:
        raise BadInputError(
            f"{file} is damaged, or holds more than tensors, so that loading it could run code.",
            "Use a safetensors copy of the model.",
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle fails wherever its bytes lead
        raise BadInputError(f"{file} is cut short, or is not a PyTorch checkpoint.", FETCH_AGAIN) from error
    if not isinstance(content, dict):
        raise BadInputError(f"{file} does not hold named tensors.", FETCH_AGAIN)
    for name, value in content.items():
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu):
            raise BadInputError(f"In {file}, {name} is not a plain tensor.", "Save only the model's state_dict.")
    return content


class PickleSource:
    """Files that `torch.save` wrote, opened so that they can't run code."""

    # Pages stay resident until their mapping goes, so the files are mapped afresh after this much.
    _REMAP_BYTES = 2**29

    def __init__(self, files: list[Path]) -> None:
        self._open = {file: _unpickle(file) for file in files}
        self._mapped = {file for file in files if read_start(file, 8).startswith(b"PK")}
        self._bytes_read = 0
        self.tensors = by_name(
            [
                StoredTensor(name, file, TYPE_NAMES.get(each.dtype, str(each.dtype)), tuple(each.shape), 0, each.nbytes)
                for file, content in self._open.items()
                for name, each in content.items()
            ]
        )

    def _release(self) -> None:
        self._open = {file: content for file, content in self._open.items() if file not in self._mapped}
        self._bytes_read = 0

    def read(self, tensor: StoredTensor) -> Tensor:
        if self._bytes_read > self._REMAP_BYTES:
            self._release()
        self._bytes_read += tensor.size
        if tensor.file not in self._open:
            self._open[tensor.file] = _unpickle(tensor.file)
        values = self._open[tensor.file][tensor.name].detach()
        return in_shape_of(tensor, values if tensor.index is None else values[tensor.index]).contiguous()

    def map(self, tensor: StoredTensor) -> Tensor:
        if self._bytes_read:  # the result outlives this call, and would keep the earlier reads' pages resident
            self._release()
        values = self.read(tensor)
        self._bytes_read = 0
        return values


def open_files(files: list[Path]) -> Source:
    return SafetensorsSource(files) if files[0].suffix == ".safetensors" else PickleSource(files)
