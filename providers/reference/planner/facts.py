"""What planning needs to know of a model: from disk, from the catalogue, or from headers on the Hub."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llama_wizard import checkpoint, footprint, hub
from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.checkpoint import StoredTensor
from llama_wizard.checkpoint.inventory import Inventory, take_inventory
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.errors import BadInputError
from llama_wizard.model_names import CatalogueEntry, catalogue_entry
from llama_wizard.schemes import BITS

_LARGEST_HEADER = 100_000_000
_TIMEOUT_SECONDS = 30
_SHARDS_AT_ONCE = 8


@dataclass(frozen=True)
class Facts:
    inventory: Inventory
    download_bytes: int
    is_on_disk: bool = False

    @property
    def spec(self) -> ModelSpec:
        return self.inventory.spec

    @property
    def parameters(self) -> int:
        """Of the matrices and the embedding table, which is all but a few in ten thousand."""
        if self.spec.fallback and (tensors := self.inventory.tensors):  # whose sizes in the spec are guesses
            return sum(math.prod(tensor.shape) for tensor in tensors.values() if len(tensor.shape) in (2, 3))
        return footprint.parameters(self.spec)


def from_catalogue(entry: CatalogueEntry) -> Facts:
    spec = spec_from(entry.config, entry.id)
    inventory = Inventory(spec, QuantizationConfig(), {}, stored=entry.stored)
    return Facts(inventory, footprint.parameters(spec) * BITS[entry.stored] // 8)


def from_folder(folder: Path, model: str) -> Facts:
    inventory = take_inventory(folder, model, checkpoint.read_headers(folder))
    size = sum(file.stat().st_size for file in checkpoint.weight_files(folder) if file.exists())
    return Facts(inventory, size, is_on_disk=True)


def _read_remotely(model: str, commit: str, name: str, first: int, count: int) -> bytes:
    """Stops reading by itself, since a mirror may ignore the range and send the whole file."""
    from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = {**build_hf_headers(), "Range": f"bytes=0-{first + count - 1}"}
    url, data = hf_hub_url(model, name, revision=commit), bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        for piece in reply.iter_bytes():
            data += piece
            if len(data) >= first + count:
                break
    return bytes(data[first : first + count])


def _remote_header(model: str, folder: Path, name: str, size: int | None) -> list[StoredTensor]:
    def read(first: int, count: int) -> bytes:
        return hub.retrying(lambda: _read_remotely(model, folder.name, name, first, count))

    length = int.from_bytes(read(0, 8), "little")
    if length > _LARGEST_HEADER:
        raise BadInputError(f"{name} of {model} has no valid safetensors header.", "Choose another copy of the model.")
    return checkpoint.parse_header(read(8, length), folder / name, size or sys.maxsize)


def _from_hub(model: str, revision: str | None) -> Facts:
    folder = hub.fetch_config(model, revision)
    with hub.talking_to_hub(model, revision):
        sizes = hub.list_files(model, revision)
        names = checkpoint.weight_names(list(sizes))
        if names[0].endswith(".index.json"):
            names = checkpoint.shard_names(hub.fetch_file(model, folder, names[0]))
        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
            readable = [name for name in names if name.endswith(".safetensors")]
            shards = pool.map(lambda name: _remote_header(model, folder, name, sizes.get(name)), readable)
            tensors = {tensor.name: tensor for shard in shards for tensor in shard}
    # A mirror may list no sizes.
    missing = sum(
        sizes.get(name) or sum(tensor.size for tensor in tensors.values() if tensor.file == folder / name)
        for name in names
        if not (folder / name).exists()
    )
    return Facts(take_inventory(folder, model, tensors), missing)


def look_up(model: str, revision: str | None, here: bool = True) -> Facts:
    """Uses the network only for a model that is neither on disk nor in the catalogue."""
    entry = catalogue_entry(model)
    if (here or not entry) and (folder := hub.find_on_disk(model, revision)):
        return from_folder(folder, model)
    return from_catalogue(entry) if entry else _from_hub(model, revision)
