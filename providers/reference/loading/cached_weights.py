"""Maps a model's weights from the weight cache, building the file first if need be. Mapping needs no torch."""

import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from llama_wizard import weight_cache
from llama_wizard.errors import describe_os_error
from llama_wizard.files import replacing
from llama_wizard.providers.reference.kernels.cpu import library, memory_nodes
from llama_wizard.providers.reference.model.host_memory import prefer_huge_pages
from llama_wizard.providers.reference.model.weights import Entry

Build = Callable[[], Iterable[tuple[str, Entry]]]

_CHECKSUM_WINDOW = 2**26
_SMALL_ALIGNMENT = 64  # for arrays of less than a page, such as norms


def _map(file: BinaryIO, size: int, offset: int = 0) -> np.ndarray:
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
    prefer_huge_pages(pages)
    return np.frombuffer(pages, np.uint8)


def _stamp(file: BinaryIO) -> str:
    """Changes when the file is written to, and when the machine restarts, as it does after a power cut."""
    import psutil

    stat = os.fstat(file.fileno())
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {psutil.boot_time()}"


class _Table:
    """An embedding table, whose rows are read from the file as they are needed.

    Mapping it would soon make all of it resident, since Linux maps up to 2 MiB around each row that is read.
    """

    def __init__(self, file: BinaryIO, offset: int, dtype: str, shape: list[int]) -> None:
        self.shape = shape
        self._descriptor, self._offset, self._dtype = os.dup(file.fileno()), offset, np.dtype(dtype)
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, tokens: list[int]) -> np.ndarray:
        size = self.shape[1] * self._dtype.itemsize
        rows = b"".join(os.pread(self._descriptor, size, self._offset + token * size) for token in tokens)
        return np.frombuffer(rows, self._dtype).reshape(len(tokens), -1)


def _entry(file: BinaryIO, data: np.ndarray, described: dict[str, Any]) -> Entry:
    if table := described["arrays"].get("table"):
        return Entry({"table": _Table(file, *table)}, described["facts"])
    arrays = {
        name: np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        for name, (offset, dtype, shape) in described["arrays"].items()
    }
    return Entry(arrays, described["facts"])


@dataclass(frozen=True, kw_only=True)
class CachedWeights:
    """One file of the weight cache."""

    model: str
    source: Path
    scheme: str
    layout: str
    fingerprint: str
    description: dict[str, Any]
    threads: int

    @property
    def path(self) -> Path:
        return weight_cache.path_for(self.model, self.source, self.scheme, self.layout)

    def load(self, build: Build, warn: Callable[[str], None]) -> dict[str, Entry]:
        if entries := self._open(lambda message: None):
            return entries
        from filelock import FileLock  # slow to import, and a warm start needs no lock

        try:
            weight_cache.name_folder(self.model)
            with FileLock(self.path.with_suffix(".lock")):
                # Another process may have built it while we waited.
                if entries := self._open(warn):
                    return entries
                for abandoned in self.path.parent.glob(f".{self.path.name}.*.partial"):
                    abandoned.unlink()
                weight_cache.remove_superseded(self.model, self.scheme, self.layout, self.fingerprint)
                self._write(build)
                if entries := self._open(warn):
                    return entries
        except OSError as error:
            warn(
                f"Can't cache the quantized weights in {self.path.parent} ({describe_os_error(error)}), so every "
                "start quantizes again. Free some space, or set LLAMA_WIZARD_HOME to another folder."
            )
        return dict(build())

    def _checksum(self, file: BinaryIO, size: int) -> int:
        """A window at a time, so that the whole file, embeddings and all, is never resident at once."""
        total = 0
        for offset in range(0, size, _CHECKSUM_WINDOW):
            data = _map(file, min(size - offset, _CHECKSUM_WINDOW), offset=offset)
            total = (31 * total + library.checksum(data.ctypes.data, len(data), self.threads)) % 2**64
        return total

    def _is_intact(self, file: BinaryIO, index: weight_cache.Index) -> bool:
        """Reading a large mixture of experts takes long, so a file is summed again only if its stamp has changed."""
        record, stamp = self.path.with_suffix(".checked"), _stamp(file)
        with suppress(OSError):
            if record.read_bytes() == stamp.encode():
                return True
        if self._checksum(file, index.data_bytes) != index.checksum:
            return False
        with suppress(OSError):
            record.write_bytes(stamp.encode())
        return True

    def _open(self, warn: Callable[[str], None]) -> dict[str, Entry] | None:
        try:
            with self.path.open("rb") as file:
                index = weight_cache.read_index(file)
                if index and index.fingerprint != self.fingerprint:
                    return None
                if index and self._is_intact(file, index):
                    data = _map(file, index.data_bytes)
                    memory_nodes.spread(data.ctypes.data, len(data))
                    return {name: _entry(file, data, described) for name, described in index.entries.items()}
        except OSError:
            return None
        warn(f"The cached weights of {self.model} are damaged. Quantizing again.")
        return None

    def _write(self, build: Build) -> None:
        def write(array: np.ndarray) -> tuple[int, str, tuple[int, ...]]:
            alignment = weight_cache.ALIGNMENT if array.nbytes >= weight_cache.ALIGNMENT else _SMALL_ALIGNMENT
            file.write(bytes(-file.tell() % alignment))
            offset = file.tell()
            file.write(array.data)
            return offset, array.dtype.name, array.shape

        # The first start need not wait for the disk: the checksum finds what a power cut does.
        with replacing(self.path, is_durable=False) as file:
            entries = {}
            for name, entry in build():
                entries[name] = {
                    "facts": entry.facts,
                    "arrays": {key: write(each) for key, each in entry.arrays.items()},
                }
                del entry  # or it would be held while the next one is made
            file.flush()
            size = file.tell()
            index = weight_cache.Index(
                model=self.model,
                scheme=self.scheme,
                layout=self.layout,
                fingerprint=self.fingerprint,
                data_bytes=size,
                checksum=self._checksum(file, size),
                description=self.description,
                entries=entries,
            )
            weight_cache.write_index(file, index)
