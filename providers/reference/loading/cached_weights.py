"""Maps packed matrices from the weight cache, building the file first if need be."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock
from torch import Tensor

from llama_wizard import weight_cache
from llama_wizard.errors import describe_os_error
from llama_wizard.files import replacing
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.loading.weights import Packed
from llama_wizard.providers.reference.model.host_memory import prefer_huge_pages

Build = Callable[[], Iterable[tuple[str, dict[str, Tensor]]]]


def _map(file: BinaryIO, size: int) -> Tensor:
    # Copy-on-write only because torch wants a writable buffer. Nothing writes to it.
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    prefer_huge_pages(pages)
    return torch.frombuffer(pages, dtype=torch.uint8)


@dataclass(frozen=True)
class CachedWeights:
    model: str
    source: Path
    scheme: str
    layout: str
    fingerprint: str
    threads: int

    @property
    def path(self) -> Path:
        return weight_cache.path_for(self.model, self.source, self.scheme, self.layout)

    def load(self, build: Build, warn: Callable[[str], None]) -> Packed:
        if packed := self._open(lambda message: None):
            return packed
        try:
            weight_cache.name_folder(self.model)
            with FileLock(self.path.with_suffix(".lock")):
                # Another process may have built it while we waited.
                if packed := self._open(warn):
                    return packed
                for abandoned in self.path.parent.glob(f".{self.path.name}.*.partial"):
                    abandoned.unlink()
                self._write(build)
                if packed := self._open(warn):
                    return packed
        except OSError as error:
            warn(
                f"Can't cache the quantized weights in {self.path.parent} ({describe_os_error(error)}), so every "
                "start quantizes again. Free some space, or set LLAMA_WIZARD_HOME to another folder."
            )
        return dict(build())

    def _checksum(self, data: Tensor) -> int:
        return library.checksum(data.data_ptr(), len(data), self.threads)

    def _open(self, warn: Callable[[str], None]) -> Packed | None:
        try:
            with self.path.open("rb") as file:
                index = weight_cache.read_index(file)
                if index and index.fingerprint != self.fingerprint:
                    return None
                data = _map(file, index.data_bytes) if index else None
        except OSError:
            return None
        # The sum also faults every page in, which the first token would have to do anyway.
        if index is None or data is None or self._checksum(data) != index.checksum:
            warn(f"The cached weights of {self.model} are damaged. Quantizing again.")
            return None
        packed: Packed = defaultdict(dict)
        for key, (offset, size) in index.arrays.items():
            matrix, _, array = key.rpartition(":")
            packed[matrix][array] = data[offset : offset + size]
        return dict(packed)

    def _write(self, build: Build) -> None:
        # The first start need not wait for the disk: the checksum finds what a power cut does.
        with replacing(self.path, is_durable=False) as file:
            arrays = {}
            for matrix, packed in build():
                for array, data in packed.items():
                    arrays[f"{matrix}:{array}"] = (file.tell(), len(data))
                    file.write(data.numpy().data)
                    file.write(bytes(-len(data) % weight_cache.ALIGNMENT))
            file.flush()
            size = file.tell()
            checksum = self._checksum(_map(file, size))
            index = weight_cache.Index(self.model, self.scheme, self.layout, self.fingerprint, size, checksum, arrays)
            weight_cache.write_index(file, index)
