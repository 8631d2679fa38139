"""A GGUF file's metadata and table of tensors.

The `gguf` package's reader needs the whole file on disk, and takes seconds over a large vocabulary.
"""

import itertools
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from llama_wizard.checkpoint.stored import FETCH_AGAIN, StoredTensor, by_name, read_start
from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.ggml_types import ggml_type

MAGIC = b"GGUF"

# Gemma's header, among the largest, has about 1.3 million values in 16 MB.
_LARGEST_HEADER = 100_000_000
_MOST_VALUES = 4_000_000
_MOST_ENTRIES = 65_536  # keys, or tensors
_MOST_AXES = 4
_CHUNK = 2**20
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class Readable(Protocol):
    def read(self, count: int, /) -> bytes:
        """At most `count` bytes, and none only at the end."""


@dataclass(frozen=True)
class Header:
    """Of one file, or of all the parts of a split one.

    A tensor's `dtype` is GGML's name for it, such as F16 or Q4_K. Its shape has the columns last, as in torch.
    """

    files: tuple[Path, ...]
    metadata: dict[str, Any]  # numbers, flags, strings and lists of them
    tensors: dict[str, StoredTensor]

    @property
    def file(self) -> Path:
        return self.files[0]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))


class _Parser:
    """Reads forwards only, and checks every length before it reads that much."""

    def __init__(self, stream: Readable, file: Path, size: int | None) -> None:
        self._stream, self._file, self._size = stream, file, size
        self._data = bytearray()
        self._values = 0
        self.position = 0

    def damaged(self, fault: str) -> BadInputError:
        return BadInputError(f"{self._file} has a damaged GGUF header: {fault}.", FETCH_AGAIN)

    def _fill(self, end: int) -> None:
        if end > _LARGEST_HEADER:
            raise self.damaged(f"it claims more than {_LARGEST_HEADER // 10**6} MB")
        while len(self._data) < end:
            is_there = self._size is None or end <= self._size
            if not is_there or not (chunk := self._stream.read(_CHUNK)):
                raise BadInputError(f"{self._file} is cut short, within its header.", FETCH_AGAIN)
            self._data += chunk

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, layout = self.position, struct.Struct(f"<{count}{code}")
        self.position += layout.size
        self._fill(self.position)
        return layout.unpack_from(self._data, start)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so this loop calls as little as it can.
        data, end, length_at, found = self._data, self.position, _LENGTH.unpack_from, []
        for _ in range(count):
            if (start := end + _LENGTH.size) > len(data):
                self._fill(start)
            if (end := start + length_at(data, end)[0]) > len(data):
                self._fill(end)
            found.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return found

    def name(self) -> str:
        (name,) = self.strings(1)
        if not name or len(name) > 1024 or not name.isprintable():
            raise self.damaged(f"{name!r:.60} is not a name")
        return name

    def value(self, key: str) -> Any:
        kind, count = self.number("I"), None
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            self._values += count
        if self._values > _MOST_VALUES:
            raise self.damaged(f"{key} claims {count:,} values")
        if kind != _STRING and kind not in _NUMBERS:
            raise self.damaged(f"{key} has the unknown type {kind}")
        length = 1 if count is None else count
        values = self.strings(length) if kind == _STRING else list(self.numbers(_NUMBERS[kind], length))
        return values[0] if count is None else values

    def tensor(self) -> StoredTensor:
        """Its offset counts from the end of the header."""
        name, axes = self.name(), self.number("I")
        if axes > _MOST_AXES:
            raise self.damaged(f"{name} claims {axes:,} axes")
        shape, number, offset = self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q")
        if (kind := ggml_type(number)) is None:
            raise BadInputError(
                f"In {self._file}, {name} has the type {number}, which llama-wizard does not know.",
                "Use another quantization of the model, such as Q4_K_M.",
            )
        if math.prod(shape[-1:]) % kind.block_size:
            raise self.damaged(f"{name} has rows that are not whole blocks of {kind.name}")
        return StoredTensor(name, self._file, kind.name, shape, offset, kind.stored_bytes(math.prod(shape)))


def is_gguf(file: Path) -> bool:
    """By its first bytes, whatever its name. False for anything but a readable file."""
    try:
        if not file.is_file():  # opening a pipe would wait for its writer
            return False
        with file.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def _require_version(parser: _Parser, file: Path) -> None:
    if bytes(parser.numbers("B", len(MAGIC))) != MAGIC:
        raise BadInputError(f"{file} does not start as a GGUF file does.", FETCH_AGAIN)
    if (version := parser.number("I")) not in _VERSIONS:
        is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
        kind = "is for big-endian machines" if is_swapped else f"is in version {version} of GGUF"
        raise BadInputError(f"{file} {kind}.", "Use a little-endian file of version 2 or 3.")


def parse_header(stream: Readable, file: Path, size: int | None) -> Header:
    """Of one file, from a stream at its first byte. `size` is the whole file's, if that is known."""
    parser = _Parser(stream, file, size)
    _require_version(parser, file)
    tensor_count, key_count = parser.numbers("Q", 2)
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise parser.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := parser.name()) in metadata:
            raise parser.damaged(f"it has {key} twice")
        metadata[key] = parser.value(key)
    listed = [parser.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise parser.damaged(f"its alignment is {alignment!r:.60}")
    start = parser.position + -parser.position % alignment
    tensors = [replace(tensor, offset=start + tensor.offset) for tensor in listed]
    for before, after in itertools.pairwise(sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))):
        if before.offset + before.size > after.offset:
            raise parser.damaged(f"{before.name} overlaps {after.name}")
    for tensor in tensors:
        if tensor.offset % alignment:
            raise parser.damaged(f"{tensor.name} is not aligned")
        if size is not None and tensor.offset + tensor.size > size:
            raise BadInputError(f"{file} is cut short: {tensor.name} lies outside it.", FETCH_AGAIN)
    return Header((file,), metadata, by_name(tensors))


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split file, given any one of them. Any other name comes back alone."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}{match[4]}" for part in range(1, int(match[3]) + 1)]


def join_parts(parts: Sequence[Header]) -> Header:
    """The header of a whole model, from those of its files in order. Only the first has the metadata."""
    first = parts[0]
    for place, part in enumerate(parts):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (number, count) != (place, len(parts)):
            which = f"part {number + 1}" if isinstance(number, int) else "a part"
            raise BadInputError(
                f"{part.file} is {which} of {count!r:.20}, but its name does not say so.",
                "Keep all the parts in one folder, with names that end as in -00001-of-00002.gguf.",
            )
    tensors = by_name([tensor for part in parts for tensor in part.tensors.values()])
    if len(parts) > 1 and first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise BadInputError(f"{first.file} and its other parts do not belong together.", FETCH_AGAIN)
    return Header(tuple(part.file for part in parts), first.metadata, tensors)


def _read_part(file: Path) -> Header:
    read_start(file, 8)  # explains a file that is missing, or is a Git LFS pointer
    try:
        with file.open("rb") as stream:
            return parse_header(stream, file, file.stat().st_size)
    except OSError as error:
        raise BadInputError(f"Can't read {file}: {describe_os_error(error)}.", FETCH_AGAIN) from error


def part_files(file: Path) -> list[Path]:
    """Give a link as it is: in the Hugging Face cache, only links have the parts' names."""
    return [file.with_name(name) for name in part_names(file.name)]


def read_header(file: Path) -> Header:
    """Of a whole model, given its file or any of its parts."""
    return join_parts([_read_part(part) for part in part_files(file)])
