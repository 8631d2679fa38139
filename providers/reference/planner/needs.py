"""The memory that a model takes on each device, with its KV cache full."""

from dataclasses import dataclass, replace

from llama_wizard import gpu_kernels, memory
from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.shares import Share
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.providers.reference.planner.storage import Storage
from llama_wizard.schemes import BITS

# Resident sizes measured on Linux. benchmarks/planner.py shows how well they hold.
_PROCESS_BYTES = {"cpu": 268 * 2**20, "cuda": 548 * 2**20, "rocm": 548 * 2**20}  # by torch's build; rocm is assumed
_TRANSFORMERS_BYTES = 320 * 2**20
RAY_CLUSTER_BYTES = 750 * 2**20  # a private one's processes, with our server
_TOKENIZER_BYTES_PER_TOKEN = 500
# The table is mapped, so only the pages of tokens that occur are read, and the system can take those back.
_EMBEDDING_SHARE = 0.5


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

    @property
    def running_bytes(self) -> int:
        held = self.weights_bytes + self.embedding_bytes + self.kv_cache_bytes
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
            activations_bytes=self.activations_bytes + other.activations_bytes,
            loading_bytes=max(self.loading_bytes, self.weights_bytes + other.loading_bytes),
        )

    def times(self, count: int, shares_weights: bool) -> "Need":
        """For replicas side by side. They map one table of embeddings, and take turns to fill a weight cache."""
        loaders = 1 if shares_weights else count
        return replace(
            self,
            weights_bytes=loaders * self.weights_bytes,
            kv_cache_bytes=count * self.kv_cache_bytes,
            activations_bytes=count * self.activations_bytes,
            overhead_bytes=count * self.overhead_bytes,
            loading_bytes=loaders * self.loading_bytes,
        )


@dataclass(frozen=True)
class Replicas:
    count: int
    gpus_each: float | None  # None leaves that to device and tensor_parallel_size
    has_own_cluster: bool = True

    @property
    def per_card(self) -> int:
        return max(int(1 / (self.gpus_each or 1)), 1)


def _cpu_activations(spec: ModelSpec, limits: Limits) -> int:
    """float32 rows of the widest step, and the logits of a step that checks every guess."""
    widths = sum(rows + columns for rows, columns in spec.layer_matrices())
    guessing_rows = limits.max_step_tokens - limits.prefill_tokens
    rotary = limits.max_seq_len * spec.rope.dimensions
    return 4 * (limits.max_step_tokens * widths + guessing_rows * spec.vocab_size + rotary)


def _conversion(facts: Facts, storage: Storage, ranks: int) -> int:
    """The largest matrix as it is read, beside its converted copy. Each rank may read a whole one of the layers'."""
    spec, stored_size = facts.spec, BITS[facts.inventory.stored] // 8
    matrices = [(*shape, storage.scheme) for shape in spec.layer_matrices()]
    return ranks * max(
        rows * columns * stored_size + memory.matrix_bytes(rows, columns, scheme)
        for rows, columns, scheme in (*matrices, (spec.vocab_size // ranks, spec.hidden_size, storage.head))
    )


def host_need(facts: Facts, storage: Storage, free: int | None, torch_platform: str, ranks: int) -> Need:
    """What the processes take wherever the model runs. They share the embeddings, and only one has a tokenizer."""
    spec = facts.spec
    table = spec.vocab_size * spec.hidden_size * BITS[facts.inventory.stored] // 8
    overhead = ranks * _PROCESS_BYTES[torch_platform] + _TOKENIZER_BYTES_PER_TOKEN * spec.vocab_size
    return Need(
        "cpu",
        free,
        embedding_bytes=0
        if spec.fallback
        else int(table * _EMBEDDING_SHARE),  # transformers holds it among the weights
        overhead_bytes=overhead + (_TRANSFORMERS_BYTES if spec.fallback else 0),
        loading_bytes=_conversion(facts, storage, ranks),
    )


def with_share(need: Need, facts: Facts, share: Share, storage: Storage, limits: Limits, on_card: bool) -> Need:
    """Adds a rank's weights, KV cache and working memory, by the sums that the engine allocates by."""
    spec, whole = share.spec, facts.inventory.weights_bytes(storage.scheme, storage.head)
    weights = need.weights_bytes + share.weights_bytes(whole, storage.scheme, storage.head)
    workspace = gpu_kernels.workspace_bytes(spec, limits.max_batch_size) if on_card else _cpu_activations(spec, limits)
    return replace(
        need,
        weights_bytes=weights,
        kv_cache_bytes=need.kv_cache_bytes + memory.kv_cache_bytes(spec, limits.blocks, storage.cache),
        activations_bytes=need.activations_bytes + workspace,
        loading_bytes=max(need.loading_bytes, weights),
    )
