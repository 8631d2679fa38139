"""Files that hold a whole quantized model, laid out for one family of kernels and mapped at the next start.

A file is the arrays, each aligned, then a JSON index, then a trailer: the index's length, its
CRC-32 and a magic word. Files are disposable: one that is stale or damaged is built again.
"""

import hashlib
import json
import re
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from llama_wizard.files import home

VERSION = 2
ALIGNMENT = 4096

_MAGIC = b"LWWEIGHT"
_TRAILER = struct.Struct("<QI8s")


@dataclass(frozen=True)
class Index:
    """What a file holds."""

    model: str
    scheme: str
    layout: str
    fingerprint: str  # of the source files and the config
    data_bytes: int
    checksum: int
    description: dict[str, Any]  # what could otherwise be learned only by opening the checkpoint
    entries: dict[str, dict[str, Any]]  # each part's facts, and its arrays as [offset, dtype, shape]
    version: int = VERSION


@dataclass(frozen=True)
class CachedFile:
    path: Path
    model: str
    scheme: str | None  # None for a file that is half written, damaged or of another version
    size: int
    layout: str | None = None
    fingerprint: str | None = None


def _folder() -> Path:
    return home() / "weights"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def model_folder(model: str) -> Path:
    return _folder() / _digest(model)


def path_for(model: str, source: Path, scheme: str, layout: str) -> Path:
    return model_folder(model) / f"{_digest(VERSION, str(source), scheme, layout)}.weights"


def fingerprint(files: list[Path], config: object) -> str:
    stats = [file.stat() for file in files]
    return _digest(config, [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats])


def write_index(file: BinaryIO, index: Index) -> None:
    text = json.dumps(vars(index)).encode()
    file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC))


def read_index(file: BinaryIO) -> Index | None:
    """None if the index is damaged or of another version."""
    try:
        end = file.seek(-_TRAILER.size, 2)
        length, crc, magic = _TRAILER.unpack(file.read())
        if magic != _MAGIC or length > end:
            return None
        file.seek(end - length)
        text = file.read(length)
        index = Index(**json.loads(text)) if zlib.crc32(text) == crc else None
    except (OSError, ValueError, TypeError):
        return None
    return index if index and index.version == VERSION and index.data_bytes == end - length else None


def descriptions(model: str, fingerprint: str) -> list[dict[str, Any]]:
    """Those of the files that were made from the same source, in whatever scheme."""
    found = []
    for path in model_folder(model).glob("*.weights"):
        with suppress(OSError), path.open("rb") as file:
            if (index := read_index(file)) and index.fingerprint == fingerprint:
                found.append(index.description)
    return found


def remove_superseded(model: str, scheme: str, layout: str, fingerprint: str) -> None:
    """Frees the model's files that an older release wrote, in another version of the format or of the layout."""
    for path in model_folder(model).glob("*.weights"):
        with suppress(OSError):
            with path.open("rb") as file:
                index = read_index(file)
            if index and (index.scheme, index.fingerprint) != (scheme, fingerprint):
                continue
            if index is None or _version_of(index.layout) != _version_of(layout):
                path.unlink()


def _version_of(layout: str) -> list[str]:
    return re.findall(r"\d+", layout)[:1]


def name_folder(model: str) -> None:
    """Records whose folder this is, so that even damaged files can be listed and freed."""
    model_folder(model).mkdir(parents=True, exist_ok=True)
    (model_folder(model) / "model").write_text(model, encoding="utf-8")


def cached_files() -> list[CachedFile]:
    found = []
    for path in sorted(_folder().glob("*/*")):
        if path.suffix in (".weights", ".partial"):
            try:
                with path.open("rb") as file:
                    index = read_index(file)
                model = index.model if index else (path.parent / "model").read_text("utf-8", "replace")
                size = path.stat().st_size
                if index:
                    found.append(CachedFile(path, model, index.scheme, size, index.layout, index.fingerprint))
                else:
                    found.append(CachedFile(path, model, None, size))
            except OSError:  # another process has just replaced or removed it
                continue
    return found
