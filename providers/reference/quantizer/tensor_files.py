"""Writes safetensors files without holding their tensors."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from llama_wizard.checkpoint import INDEX_FILE, WHOLE_FILE
from llama_wizard.providers.reference.formats.sources import TYPE_NAMES

SHARD_BYTES = 4 * 2**30

_ALIGNMENT = 8
_ENTRY_BYTES = 160  # more than a header's entry takes beside its name

Named = tuple[str, Tensor]


def _aligned(tensors: Iterator[Named]) -> Iterator[Named]:
    """The format allows no gaps, so tensors whose size would misalign the next one go last, the widest types first."""
    size, late = 0, []
    for name, tensor in tensors:
        size += tensor.nbytes
        if tensor.nbytes % _ALIGNMENT:
            late.append((name, tensor))
        else:
            yield name, tensor
        if size >= SHARD_BYTES:
            break
    yield from sorted(late, key=lambda named: -named[1].itemsize)


def _write_shard(path: Path, tensors: Iterator[Named], header_bytes: int) -> dict[str, int]:
    """The header is known only at the end, so room is left for it and filled up with spaces."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    sizes, offset = {}, 0
    with path.open("xb") as file:
        file.seek(8 + header_bytes)
        for name, tensor in _aligned(tensors):
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            span = [offset, offset + tensor.nbytes]
            header[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
            sizes[name], offset = tensor.nbytes, span[1]
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= header_bytes
        file.seek(0)
        file.write(header_bytes.to_bytes(8, "little") + text.ljust(header_bytes))
        file.flush()
        os.fsync(file.fileno())
    return sizes


def write_tensors(folder: Path, tensors: Iterable[Named], like: list[str]) -> None:
    """`like` sizes the header: it needs at least one name for each tensor, of about the same length."""
    header_bytes = sum(len(json.dumps(name)) + _ENTRY_BYTES for name in ["", *like]) // _ALIGNMENT * _ALIGNMENT
    remaining, shards = iter(tensors), list[dict[str, int]]()
    for first in remaining:
        shards.append(_write_shard(folder / f"{len(shards)}.shard", chain([first], remaining), header_bytes))
    weight_map: dict[str, str] = {}
    for index, sizes in enumerate(shards):
        filename = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WHOLE_FILE
        (folder / f"{index}.shard").rename(folder / filename)
        weight_map |= dict.fromkeys(sizes, filename)
    if len(shards) > 1:
        metadata = {"total_size": sum(sum(sizes.values()) for sizes in shards)}
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))
