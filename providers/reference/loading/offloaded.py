"""Loads a model that runs partly on the CPU, and joins its two parts into one forward pass."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

from llama_wizard.architecture.parts import ExpertsPart, Part
from llama_wizard.checkpoint.stored import StoredTensor
from llama_wizard.hub import Progress
from llama_wizard.inventory.contents import StoredSchemePolicy
from llama_wizard.inventory.placement import StoredLayer
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.cpu.host_experts import HostExperts
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.loading.threads import loading_threads
from llama_wizard.providers.reference.loading.weights import Loader
from llama_wizard.providers.reference.model.binding import experts_of
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.providers.reference.model.storage import Storage
from llama_wizard.providers.reference.model.weights import Entry, Stage, Weights, assemble, assemble_layer
from llama_wizard.schemes import CacheFormat


class _CardLoader(Loader):
    """Reads the card's stage, and has the host's back end pack the experts that are offloaded."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        policy: StoredSchemePolicy,
        backend: Backend,
        threads: Executor,
        host: NativeBackend,
        expert_layers: tuple[int, ...],
    ) -> None:
        super().__init__(checkpoint, policy, backend, threads)
        self._host, self._expert_layers = host, expert_layers
        self.for_host = _HostLoader(checkpoint, policy, host, threads)
        self.host_experts: dict[int, HostExperts] = {}

    def _table(self, tensor: StoredTensor) -> Entry:
        self.for_host.tables[id(tensor)] = entry = super()._table(tensor)
        return entry

    def _layer(self, index: int | None, parts: list[Part], stored: StoredLayer) -> Iterator[tuple[str, Entry]]:
        if index is not None and index in self._expert_layers:
            stacks: list[Part] = [part for part in parts if isinstance(part, ExpertsPart)]
            held = assemble_layer(self._spec, dict(self.for_host._layer(index, stacks, stored)), index, stacks)
            experts = experts_of(self._spec.layers[index], held)
            self.host_experts[index] = HostExperts(experts, self._host.isa, self._host.threads)
            parts = [part for part in parts if part not in stacks]
        yield from super()._layer(index, parts, stored)


class _HostLoader(Loader):
    """Both stages look up per-layer embeddings, which can take gigabytes, so they share one copy of each table."""

    def __init__(self, checkpoint: Checkpoint, policy: StoredSchemePolicy, backend: Backend, threads: Executor) -> None:
        super().__init__(checkpoint, policy, backend, threads)
        self.tables: dict[int, Entry] = {}  # those that the card's stage has read, by the stored tensor's identity

    def _table(self, tensor: StoredTensor) -> Entry:
        if read := self.tables.get(id(tensor)):
            # One that is still in a GGUF file's blocks has facts, and is the same for every back end.
            return read if read.facts else Entry({"table": self._backend.keep_table(read.arrays["table"])})
        return super()._table(tensor)


def read_parts(
    checkpoint: Checkpoint, decision: Decision, card: Backend, host: NativeBackend, progress: Progress
) -> tuple[Weights | None, Weights]:
    """The CPU's stage, if it has whole layers, and the card's. Both are in the schemes of the whole model."""
    spec, offload = checkpoint.spec, decision.offload
    assert offload is not None
    policy = checkpoint.inventory.policy(decision.scheme, decision.head, checkpoint.adapted)
    first, last = Stage(range(offload.layers), has_head=False), Stage(decision.own_layers(spec), has_head=True)

    def host_progress(task: str, done: int, total: int | None) -> None:
        progress(f"{task} for the CPU", done, total)

    with loading_threads(host.threads) as pool:
        loader = _CardLoader(checkpoint, policy, card, pool, host, offload.expert_layers)
        on_card = assemble(spec, last, dict(loader.entries(last, progress)))
        on_host = assemble(spec, first, dict(loader.for_host.entries(first, host_progress))) if first.layers else None
    for index, experts in loader.host_experts.items():
        on_card.layers[index].host_experts = experts
    return on_host, on_card


@dataclass(frozen=True)
class JoinedCache:
    """The state of both stages. A block or slot has the same number in each."""

    host: Storage
    card: Storage

    @property
    def format(self) -> CacheFormat:
        return self.card.format

    def copy_block(self, source: int, target: int) -> None:
        self.host.copy_block(source, target)
        self.card.copy_block(source, target)

    def copy_window_block(self, source: int, target: int) -> None:
        self.host.copy_window_block(source, target)
        self.card.copy_window_block(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self.host.copy_slot(source, target)
        self.card.copy_slot(source, target)
