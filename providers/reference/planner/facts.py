"""What planning needs to know of a model: from disk, from the catalogue, or from headers on the Hub."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from llama_wizard import checkpoint, footprint, hub, text_files
from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.architecture.foreign import has_own_code
from llama_wizard.checkpoint import StoredTensor
from llama_wizard.checkpoint.adapter import read_adapter_config
from llama_wizard.checkpoint.containers import list_folder
from llama_wizard.checkpoint.gguf_tensors import is_gguf_view
from llama_wizard.checkpoint.quantization import read_quantization
from llama_wizard.errors import BadInputError
from llama_wizard.footprint import WeightSizes
from llama_wizard.inventory.contents import Inventory, StoredAs, take_inventory
from llama_wizard.inventory.overlay import read_overlay
from llama_wizard.model_names import catalogue_entry, is_local
from llama_wizard.providers.reference.fallback.estimate import ForeignWeights, count_weights
from llama_wizard.providers.reference.fallback.known import listed_model_types, require_among
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.schemes import BITS, Scheme

_LARGEST_HEADER = 100_000_000
_SHARDS_AT_ONCE = 8
_NO_FOLDER = Path(os.devnull)  # an entry of the catalogue has no files beside its config


@dataclass(frozen=True)
class Facts:
    """A model's sizes, and what is left to download."""

    inventory: Inventory
    download_bytes: int
    is_on_disk: bool = False
    folder: Path | None = None  # which has at least its config; None for an entry of the catalogue
    lacks_weights: bool = False  # it is a folder with only a config
    adapted: frozenset[str] = frozenset()  # the weights that its adapter changes

    @property
    def spec(self) -> ModelSpec:
        return self.inventory.spec

    @cached_property
    def foreign(self) -> ForeignWeights | None:
        """None unless transformers runs it."""
        return count_weights(self.inventory) if self.spec.fallback else None

    @property
    def stored_as(self) -> StoredAs:
        is_mostly_experts = bool(self.foreign and self.foreign.is_mostly_experts)
        return replace(self.inventory.stored_as, is_mostly_experts=is_mostly_experts)

    @cached_property
    def parameters(self) -> int:
        """Of the matrices and the embedding table, which is all but a few in ten thousand."""
        return self.foreign.parameters if self.foreign else footprint.parameters(self.spec)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.spec.layers)

    @property
    def table_bytes(self) -> int:
        """Of the embeddings, which are held as they are stored."""
        return self.inventory.table_bytes

    def weights(self, decision: Decision) -> WeightSizes:
        if self.foreign:
            size = self.foreign.held_bytes(decision)
            return WeightSizes(total=size, active=size)
        return self.inventory.weight_sizes(decision.scheme, decision.head, self.adapted)


def _stored_bytes(inventory: Inventory) -> int:
    """The size of the text model's files, by its config."""
    spec, plain = inventory.spec, Scheme(inventory.stored)
    if inventory.scheme is None:
        return footprint.parameters(spec) * BITS[inventory.stored] // 8
    tables = footprint.embedding_parameters(spec) - (spec.vocab_size * spec.hidden_size if spec.tied_head else 0)
    return inventory.weights_bytes(inventory.scheme, plain) + tables * BITS[inventory.stored] // 8


@cache
def from_catalogue(model: str) -> Facts:
    entry = catalogue_entry(model)
    assert entry is not None
    quantization = read_quantization(entry.config, _NO_FOLDER, model)
    inventory = Inventory(spec_from(entry.config, model), quantization, {}, entry.stored)
    return Facts(inventory, _stored_bytes(inventory))


def from_folder(folder: Path, model: str) -> Facts:
    """The folder need not have the weights."""
    files = [file for file in checkpoint.weight_files(folder) if file.exists()]
    if not files:
        if any(name.lower().endswith(".safetensors") for name in list_folder(folder)):
            checkpoint.read_headers(folder)  # says what is wrong with those files
        inventory = take_inventory(folder, model, {})
        return Facts(inventory, _stored_bytes(inventory), is_on_disk=True, folder=folder, lacks_weights=True)
    inventory = take_inventory(folder, model, checkpoint.read_headers(folder))
    return Facts(inventory, sum(file.stat().st_size for file in files), is_on_disk=True, folder=folder)


def _remote_header(model: str, folder: Path, name: str, size: int | None) -> list[StoredTensor]:
    def read(first: int, count: int) -> bytes:
        return hub.read_range(model, folder.name, name, first, count)

    length = int.from_bytes(read(0, 8), "little")
    if length > _LARGEST_HEADER:
        raise BadInputError(f"{name} of {model} has no valid safetensors header.", "Choose another copy of the model.")
    return checkpoint.parse_header(read(8, length), folder / name, size or sys.maxsize)


def _from_hub(model: str, revision: str | None) -> Facts:
    folder = hub.fetch_config(model, revision)
    if is_gguf_view(folder):
        tensors = checkpoint.read_headers(folder)
        ends = {tensor.file: tensor.offset + tensor.size for tensor in sorted(tensors.values(), key=lambda t: t.offset)}
        return Facts(take_inventory(folder, model, tensors), sum(ends.values()), folder=folder)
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
    return Facts(take_inventory(folder, model, tensors), missing, folder=folder)


def look_up(model: str, revision: str | None, here: bool = True) -> Facts:
    """Uses the network only for a model that is neither on disk nor in the catalogue."""
    entry = catalogue_entry(model)
    if (here or not entry) and (folder := hub.find_on_disk(model, revision)):
        return from_folder(folder, model)
    return from_catalogue(entry.id) if entry else _from_hub(model, revision)


def _with_spec(facts: Facts, spec: ModelSpec, tensors: dict[str, StoredTensor]) -> Facts:
    old = facts.inventory
    return replace(facts, inventory=Inventory(spec, old.quantization, tensors, old.stored))


def _with_adapter(facts: Facts, adapter: Path) -> Facts:
    """An adapter can grow the vocabulary, and widen the quantized matrices that it changes."""
    if not facts.inventory.tensors or not (overlay := read_overlay(adapter, facts.spec, facts.inventory.tensors)):
        return facts
    facts = _with_spec(facts, overlay.spec, overlay.tensors)
    if stored := facts.inventory.model:
        overlay.check_shapes([*stored.matrices, stored.head])
    return replace(facts, adapted=overlay.adapted)


def as_it_will_run(facts: Facts, model: str, adapter: str | None = None, trust_remote_code: bool = False) -> Facts:
    """With the settings that change a model's weights. Refuses what a start would refuse."""
    adapter_folder = hub.find_adapter(adapter) if adapter else None
    if adapter_folder:
        read_adapter_config(adapter_folder)
    if facts.folder is None:
        return facts
    if facts.spec.fallback or trust_remote_code:
        config = checkpoint.read_config(facts.folder, model)
        if trust_remote_code and has_own_code(config):
            spec = replace(facts.spec, fallback="trust_remote_code runs the code that it brings")
            facts = _with_spec(facts, spec, facts.inventory.tensors)
        if facts.spec.fallback and (known := listed_model_types()):
            require_among(known, model, config, trust_remote_code)
    if facts.foreign:
        facts.foreign.require_loadable(model)
    return _with_adapter(facts, adapter_folder) if adapter_folder else facts


def missing_files(facts: Facts, model: str, has_adapter: bool) -> str | None:
    """What a start would miss in a local folder. An adapter may bring the tokenizer."""
    if facts.lacks_weights:
        return "weights"
    if (
        is_local(model)
        and not has_adapter
        and facts.folder
        and not text_files.has_vocabulary(list_folder(facts.folder))
    ):
        return "tokenizer"
    return None
