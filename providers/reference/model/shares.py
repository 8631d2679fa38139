"""Which part of a model each rank holds. The planner counts by this too, so it imports no torch."""

from dataclasses import dataclass, replace

from llama_wizard import footprint, memory
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec, Mixer
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.schemes import GROUP_SIZES, Scheme

MOST_RANKS = 64
_TOLERATED_EXCESS = 1.05  # of the largest part over an even one


def _cut(count: int, size: int) -> list[range]:
    """Nearly even parts, the largest first. They end on the coarsest groups of scales that leave them so."""
    for unit in (*sorted(GROUP_SIZES, reverse=True), 1):
        each, extra = divmod(memory.ceil_div(count, unit), size)
        edges = [min((rank * each + min(rank, extra)) * unit, count) for rank in range(size + 1)]
        if edges[1] <= _TOLERATED_EXCESS * count / size and edges[-2] < count:
            break
    return list(map(range, edges, edges[1:]))


def _shifted(part: range, offset: int) -> range:
    return range(part.start + offset, part.stop + offset)


@dataclass(frozen=True)
class Share:
    """One rank's part of the model that `whole` describes. A list has every rank's part."""

    whole: ModelSpec
    rank: int = 0
    size: int = 1

    @property
    def attention(self) -> AttentionSpec:
        """A model that can be split has the same sizes in every layer."""
        return self.whole.attentions[0]

    @property
    def mlp(self) -> MlpSpec:
        mlp = self.whole.layers[0].mlp
        assert mlp is not None
        return mlp

    @property
    def queries(self) -> list[range]:
        width = self.attention.heads // self.size * self.attention.head_dim
        return [range(rank * width, (rank + 1) * width) for rank in range(self.size)]

    @property
    def inner(self) -> list[range]:
        return _cut(self.mlp.width, self.size)

    @property
    def hidden(self) -> list[range]:
        return _cut(self.whole.hidden_size, self.size)

    @property
    def vocabulary(self) -> list[range]:
        return _cut(self.whole.vocab_size, self.size)

    @property
    def kv_heads(self) -> range:
        """With fewer KV heads than ranks, neighbours each keep a copy of the one that their queries use."""
        first = self.rank * self.attention.kv_heads // self.size
        return range(first, first + max(self.attention.kv_heads // self.size, 1))

    @property
    def qkv_rows(self) -> list[range]:
        """Of all the queries, then the keys, then the values."""
        whole, heads = self.attention, self.kv_heads
        keys = _shifted(range(heads.start * whole.head_dim, heads.stop * whole.head_dim), whole.heads * whole.head_dim)
        return [self.queries[self.rank], keys, _shifted(keys, whole.kv_heads * whole.head_dim)]

    @property
    def up_rows(self) -> list[range]:
        offsets = (0, self.mlp.width) if self.mlp.gated else (0,)
        return [_shifted(self.inner[self.rank], offset) for offset in offsets]

    @property
    def spec(self) -> ModelSpec:
        """The narrower model that this rank's kernels and KV cache see."""
        if self.size == 1:
            return self.whole
        heads, kv_heads = self.attention.heads // self.size, len(self.kv_heads)
        mlp = replace(self.mlp, width=len(self.inner[self.rank]))
        mixers: dict[Mixer, Mixer] = {
            each: replace(each, heads=heads, kv_heads=kv_heads) for each in self.whole.attentions
        }
        layers = tuple(replace(layer, mixer=mixers[layer.mixer], mlp=mlp) for layer in self.whole.layers)
        return replace(self.whole, layers=layers)

    def weights_bytes(self, total: int, scheme: Scheme, head: Scheme) -> int:
        """Its part of the whole model's `total`. Exact if the layers share one scheme."""
        if self.size == 1:
            return total
        held = replace(self.spec, vocab_size=len(self.vocabulary[self.rank]))
        return total * footprint.weights_bytes(held, scheme, head) // footprint.weights_bytes(self.whole, scheme, head)

    def label(self, name: str) -> str:
        return name if self.size == 1 else f"{name}, rank {self.rank} of {self.size}"


def _why_unsplittable(spec: ModelSpec) -> str | None:
    if spec.fallback:
        return f"runs through transformers, which can't be split: {spec.fallback}"
    if any(layer.experts for layer in spec.layers):
        return "is a mixture of experts, which our engine can't split"
    if not all(isinstance(layer.mixer, AttentionSpec) for layer in spec.layers):
        return "has recurrent layers, which our engine can't split"
    sizes = {(each.heads, each.kv_heads, each.head_dim) for each in spec.attentions}
    is_unusual = any(
        each.has_gate or each.has_sinks or each.values_from_keys or each.kv_source is not None
        for each in spec.attentions
    )
    if len(sizes) > 1 or len({layer.mlp for layer in spec.layers}) > 1 or is_unusual or spec.layer_inputs_width:
        return "has layers of a kind that our engine can't split"
    return None


def possible_sizes(spec: ModelSpec) -> list[int]:
    """Every rank gets as many whole heads, and they use either its own KV heads or a single one."""
    if _why_unsplittable(spec):
        return [1]
    whole = Share(spec)
    heads, kv_heads = whole.attention.heads, whole.attention.kv_heads
    most = min(heads, whole.mlp.width, spec.vocab_size, MOST_RANKS)
    dividing = [size for size in range(1, most + 1) if heads % size == 0]
    return [size for size in dividing if kv_heads % size == 0 or size % kv_heads == 0]


def require_divisible(model: str, spec: ModelSpec, size: int) -> None:
    if size == 1 or size in (sizes := possible_sizes(spec)):
        return
    if reason := _why_unsplittable(spec):
        raise BadInputError(
            f"tensor_parallel_size is {size}, but {model} {reason}.",
            "Set tensor_parallel_size to 1, or use the vllm provider.",
        )
    attention = spec.attentions[0]
    raise BadInputError(
        f"tensor_parallel_size is {size}, which can't divide the {attention.heads} attention heads and "
        f"{attention.kv_heads} KV heads of {model}.",
        f"Choose from: {', '.join(map(str, sizes))}.",
    )


def rank_cards(first: int, size: int, visible: int) -> range:
    """The card of each rank."""
    if first + size > visible:
        usable = max(visible - first, 1)
        raise MachineError(
            f"tensor_parallel_size is {size}, which takes cuda:{first} to cuda:{first + size - 1}, "
            f"but only {visible} GPU(s) are visible.",
            f"Set tensor_parallel_size to {usable}{' or less' * (usable > 1)}, or check device and "
            "CUDA_VISIBLE_DEVICES.",
        )
    return range(first, first + size)


def rank_threads(threads: int, size: int) -> int:
    """The ranks' work is even, so a spare core would only make one of them wait longer."""
    return max(threads // size, 1)
