"""The memory that a model takes on each device, with its KV cache full."""

import functools
from dataclasses import dataclass, replace

from llama_wizard import footprint, gpu_kernels, memory
from llama_wizard.architecture import ModelSpec
from llama_wizard.inventory.contents import Inventory
from llama_wizard.providers.reference.model import offload
from llama_wizard.providers.reference.model.decision import Decision, Device, Settings, decide
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.shares import Share
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.schemes import BITS, Scheme

# Resident sizes measured on Linux. benchmarks/planner.py shows how well they hold.
_PROCESS_BYTES = {"cpu": 268 * 2**20, "cuda": 548 * 2**20, "rocm": 548 * 2**20}  # by torch's build; rocm is assumed
_WARM_PROCESS_BYTES = 60 * 2**20  # a start from the weight cache loads no torch
_TRANSFORMERS_BYTES = 320 * 2**20
RAY_CLUSTER_BYTES = 750 * 2**20  # the processes of a cluster that we start, and our server
_TOKENIZER_BYTES_PER_TOKEN = 500


@dataclass(frozen=True)
class Need:
    """What one device holds: a card has one rank, and the CPU has all of them."""

    device: str
    free_bytes: int | None  # None if it is not known
    weights_bytes: int = 0
    embedding_bytes: int = 0
    kv_cache_bytes: int = 0
    activations_bytes: int = 0
    overhead_bytes: int = 0
    loading_bytes: int = 0  # the peak while loading, overhead aside
    recurrent_state_bytes: int = 0

    @property
    def running_bytes(self) -> int:
        held = self.weights_bytes + self.embedding_bytes + self.kv_cache_bytes + self.recurrent_state_bytes
        return held + self.activations_bytes + self.overhead_bytes

    @property
    def loading_peak_bytes(self) -> int:
        return self.overhead_bytes + self.loading_bytes

    @property
    def total_bytes(self) -> int:
        return max(self.running_bytes, self.loading_peak_bytes)

    @property
    def share(self) -> float:
        return 0 if self.free_bytes is None else self.total_bytes / max(self.free_bytes, 1)

    def plus(self, other: "Need") -> "Need":
        """With a second model, which is loaded after this one."""
        return replace(
            self,
            weights_bytes=self.weights_bytes + other.weights_bytes,
            embedding_bytes=self.embedding_bytes + other.embedding_bytes,
            kv_cache_bytes=self.kv_cache_bytes + other.kv_cache_bytes,
            recurrent_state_bytes=self.recurrent_state_bytes + other.recurrent_state_bytes,
            activations_bytes=self.activations_bytes + other.activations_bytes,
            loading_bytes=max(self.loading_bytes, self.weights_bytes + other.loading_bytes),
        )

    def times(self, count: int, shares_weights: bool) -> "Need":
        """For replicas side by side. They take turns to fill a weight cache."""
        loaders = 1 if shares_weights else count
        return replace(
            self,
            weights_bytes=loaders * self.weights_bytes,
            kv_cache_bytes=count * self.kv_cache_bytes,
            recurrent_state_bytes=count * self.recurrent_state_bytes,
            activations_bytes=count * self.activations_bytes,
            overhead_bytes=count * self.overhead_bytes,
            loading_bytes=loaders * self.loading_bytes,
        )


@dataclass(frozen=True)
class Replicas:
    """Copies of one model, which Ray runs side by side."""

    count: int
    gpus_each: float | None  # None leaves that to device and tensor_parallel_size
    has_own_cluster: bool = True

    @property
    def per_card(self) -> int:
        return max(int(1 / (self.gpus_each or 1)), 1)


def _cpu_activations(spec: ModelSpec, limits: Limits, has_head: bool = True) -> int:
    """float32 rows of the widest step, and the logits of a step that checks every draft token."""
    widths = sum(map(sum, footprint.token_widths(spec)))
    draft_rows = limits.max_step_tokens - limits.prefill_tokens if has_head else 0
    rotary = limits.max_seq_len * sum(rope.dimensions for rope in {attention.rope for attention in spec.attentions})
    return 4 * (limits.max_step_tokens * widths + draft_rows * spec.vocab_size + rotary)


def _converting(facts: Facts, rows: int, columns: int, scheme: Scheme) -> int:
    """A matrix as it is read, beside its converted copy."""
    return rows * columns * BITS[facts.inventory.stored] // 8 + memory.matrix_bytes(rows, columns, scheme)


def _layer_conversion(facts: Facts, scheme: Scheme) -> int:
    parts = footprint.distinct_products(facts.spec)
    return max((_converting(facts, footprint.held_rows(part), part.columns, scheme) for part in parts), default=0)


def _conversion(facts: Facts, decision: Decision, ranks: int) -> int:
    """Of the largest matrix. All the ranks may read one at once."""
    spec, stored_size = facts.spec, BITS[facts.inventory.stored] // 8
    head = _converting(facts, spec.vocab_size // ranks, spec.hidden_size, decision.head)
    largest = max(head, _layer_conversion(facts, decision.scheme))
    # Per-layer embeddings are read whole, and can be larger than all the matrices together.
    return ranks * max(largest, spec.vocab_size * spec.layer_inputs_width * stored_size)


def host_need(facts: Facts, decision: Decision, free: int | None, torch_platform: str | None, ranks: int) -> Need:
    """What the processes take wherever the model runs. `torch_platform` is None if they load no torch."""
    spec, table = facts.spec, facts.table_bytes
    process = _PROCESS_BYTES[torch_platform] if torch_platform else _WARM_PROCESS_BYTES
    overhead = ranks * process + _TOKENIZER_BYTES_PER_TOKEN * spec.vocab_size  # only one rank has a tokenizer
    held = 0 if decision.caches_weights else ranks * table  # from the weight cache, rows are read as they are needed
    return Need(
        "cpu",
        free,
        embedding_bytes=0 if spec.fallback else held,  # transformers holds it among the weights
        overhead_bytes=overhead + (_TRANSFORMERS_BYTES if spec.fallback else 0),
        loading_bytes=_conversion(facts, decision, ranks) if torch_platform else 0,
    )


@functools.lru_cache(maxsize=256)
def _rank_spec(inventory: Inventory, rank: int, size: int) -> ModelSpec:
    return Share(inventory.spec, rank, size).spec


@functools.lru_cache(maxsize=256)  # the search for alternatives asks for the same ones again and again
def _rank_weights(inventory: Inventory, rank: int, size: int, whole: int, scheme: Scheme, head: Scheme) -> int:
    return Share(inventory.spec, rank, size).weights_bytes(whole, scheme, head)


def with_share(need: Need, facts: Facts, share: Share, decision: Decision, limits: Limits) -> Need:
    """Adds a rank's weights, state and working memory, by the sums that the engine allocates by."""
    spec, whole = _rank_spec(facts.inventory, share.rank, share.size), facts.weights(decision).total
    own = _rank_weights(facts.inventory, share.rank, share.size, whole, decision.scheme, decision.head)
    weights = need.weights_bytes + own - (decision.offload.weights_bytes if decision.offload else 0)
    workspace = (
        gpu_kernels.workspace_bytes(spec, limits.max_batch_size)
        if decision.device.gpu
        else _cpu_activations(spec, limits)
    )
    cache, recurrent = offload.state_bytes(spec, decision.own_layers(spec), decision, limits)
    return replace(
        need,
        weights_bytes=weights,
        kv_cache_bytes=need.kv_cache_bytes + cache,
        recurrent_state_bytes=need.recurrent_state_bytes + recurrent,
        activations_bytes=need.activations_bytes + workspace,
        loading_bytes=max(need.loading_bytes, weights),
    )


def with_offloaded(host: Need, facts: Facts, decision: Decision, limits: Limits) -> Need:
    """Adds the CPU's part of a model that runs on a card. That part is held while the last matrices are converted."""
    if not (part := decision.offload):
        return host
    cache, recurrent = offload.state_bytes(facts.spec, range(part.layers), decision, limits)
    last_matrix = host.embedding_bytes + part.weights_bytes + _layer_conversion(facts, decision.scheme)
    return replace(
        host,
        weights_bytes=part.weights_bytes,
        kv_cache_bytes=cache,
        recurrent_state_bytes=recurrent,
        activations_bytes=_cpu_activations(facts.spec, limits, has_head=False),
        loading_bytes=max(host.loading_bytes, last_matrix),
    )


def draft_card_bytes(name: str, draft: Facts, settings: Settings, device: Device) -> int:
    """What a draft model takes on a card. It is never offloaded, so the main model's split leaves this free."""
    decision = decide(name, draft.spec, draft.stored_as, settings, device)
    return offload.card_bytes(draft.spec, draft.weights(decision).total, decision, settings.limits)


def weight_cache_bytes(facts: Facts, decision: Decision, ranks: int) -> int:
    """The size of a model's files in the weight cache. Each rank's file has the whole embedding table."""
    return facts.weights(decision).total + ranks * facts.table_bytes if decision.caches_weights else 0
