"""The memory that a model's weights and state take, from its spec alone. The engine allocates by the same shapes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llama_wizard import schemes
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec, Mixer
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, Module
from llama_wizard.memory import BLOCK_TOKENS, VALUE_ALIGNMENT, matrix_bytes, round_up
from llama_wizard.schemes import BITS, CacheFormat, FloatFormat, Scheme
from llama_wizard.state import Capacity, Kind, StateSpec

EXPERT_ROW_MULTIPLE = 32  # each expert's matrices are padded to whole panels of the kernels


@dataclass(frozen=True)
class SchemePolicy:
    """Which scheme each matrix of a plain checkpoint is held in."""

    scheme: Scheme
    head: Scheme
    stored: FloatFormat = "bf16"

    @property
    def unquantized(self) -> Scheme:
        """For the matrices that stay in floats."""
        if not self.head.is_quantized:  # the device has one float format, which the head is in
            return self.head
        return Scheme("bf16" if self.stored == "bf16" else "fp16")

    def scheme_for(
        self, part: MatrixPart | ExpertsPart, layer: int, layers: int, module: Module | None = None
    ) -> Scheme:
        """For one module of a part, or for its experts."""
        if isinstance(part, MatrixPart) and part.is_sensitive:
            return self.unquantized
        return schemes.scheme_for(self.scheme, (module and module.role) or part.role, layer, layers)


def held_rows(part: MatrixPart | ExpertsPart) -> int:
    """The rows of the one matrix that holds the part. Experts are stacked."""
    if isinstance(part, MatrixPart):
        return part.rows
    return part.count * part.matrices * round_up(part.rows, EXPERT_ROW_MULTIPLE)


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of a model's matrices. The embedding table is counted apart, since little of it is ever read."""

    total: int
    active: int  # what one token reads, which leaves out the experts that it is not routed to
    layers: tuple[int, ...] = ()  # each layer's part of the total
    experts: tuple[int, ...] = ()  # and its experts' part of that


# The scheme of one module of a part, or of its experts, given the number of its layer.
ChooseScheme = Callable[[MatrixPart | ExpertsPart, int, Module | None], Scheme]


def weight_sizes(spec: ModelSpec, head: Scheme, choose: ChooseScheme) -> WeightSizes:
    total = active = matrix_bytes(spec.vocab_size, spec.hidden_size, head)
    layers, experts, outer = [0] * len(spec.layers), [0] * len(spec.layers), spec.outer_parts
    for layer, part in spec.products:
        if isinstance(part, ExpertsPart):
            size = matrix_bytes(held_rows(part), part.columns, choose(part, layer, None))
            active += size * part.active // part.count
            experts[layer] += size
        else:
            size = sum(matrix_bytes(each.rows, part.columns, choose(part, layer, each)) for each in part.modules)
            active += size
        total += size
        if layer or part not in outer:
            layers[layer] += size
    return WeightSizes(total, active, tuple(layers), tuple(experts))


def weights_bytes(spec: ModelSpec, scheme: Scheme, head: Scheme) -> int:
    """The matrices of a plain checkpoint."""
    policy, layers = SchemePolicy(scheme, head), len(spec.layers)
    return weight_sizes(spec, head, lambda part, layer, module: policy.scheme_for(part, layer, layers, module)).total


def part_parameters(part: MatrixPart | ExpertsPart) -> int:
    return part.rows * part.columns * (1 if isinstance(part, MatrixPart) else part.count * part.matrices)


def parameters(spec: ModelSpec) -> int:
    """Of the matrices and the embedding tables, which is all but a few in ten thousand."""
    head = 0 if spec.tied_head else spec.vocab_size * spec.hidden_size
    return sum(part_parameters(part) for _, part in spec.products) + embedding_parameters(spec) + head


def active_part_parameters(part: MatrixPart | ExpertsPart) -> int:
    return part_parameters(part) * part.active // part.count if isinstance(part, ExpertsPart) else part_parameters(part)


def active_parameters(spec: ModelSpec) -> int:
    """Those that one token is multiplied by: the head, and every other matrix but the experts that it passes by."""
    return spec.vocab_size * spec.hidden_size + sum(active_part_parameters(part) for _, part in spec.products)


def embedding_parameters(spec: ModelSpec) -> int:
    return spec.vocab_size * (spec.hidden_size + spec.layer_inputs_width)


def distinct_products(spec: ModelSpec) -> list[MatrixPart | ExpertsPart]:
    """The products of each kind of layer, once. Equal layers share one list of parts, which is quick to tell."""
    lists = {id(parts): parts for parts in (spec.outer_parts, *spec.layer_parts)}.values()
    return [part for parts in lists for part in parts if isinstance(part, MatrixPart | ExpertsPart)]


def token_widths(spec: ModelSpec) -> list[tuple[int, int]]:
    """For each distinct product, the floats that it writes and reads for one token."""

    def widths(part: MatrixPart | ExpertsPart) -> tuple[int, int]:
        if isinstance(part, MatrixPart):
            return part.rows, part.columns
        return part.active * part.matrices * part.rows, part.active * part.columns

    return list({(part.role, widths(part)): widths(part) for part in distinct_products(spec)}.values())


@dataclass(frozen=True)
class StateArray:
    """One of a layer's arrays of state. It has an entry of this shape for each block or slot of its kind."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    format: CacheFormat


def state_arrays(mixer: Mixer, format: CacheFormat) -> list[StateArray]:
    """`format` is that of keys and values. Recurrent state gathers rounding errors, so it is always float32."""
    if isinstance(mixer, AttentionSpec):
        if mixer.kv_source is not None:
            return []
        kind, heads = Kind.WINDOW if mixer.window else Kind.PAGES, mixer.kv_heads
        return [
            # Tokens are innermost, so that the scores of a block are whole vectors.
            StateArray("keys", kind, (heads, mixer.head_dim, BLOCK_TOKENS), format),
            StateArray("values", kind, (heads, BLOCK_TOKENS, round_up(mixer.head_dim, VALUE_ALIGNMENT)), format),
        ]
    arrays = [StateArray("history", Kind.RECURRENT, (mixer.taps - 1, mixer.channels), "fp32")]
    if isinstance(mixer, DeltaNetSpec):
        shape = (mixer.value_heads, mixer.key_dim, round_up(mixer.value_dim, VALUE_ALIGNMENT))
        arrays.append(StateArray("matrices", Kind.RECURRENT, shape, "fp32"))
    return arrays


def state_of(spec: ModelSpec) -> StateSpec:
    """The kinds of state that the scheduler must look after."""
    windows = [attention.window or 0 for attention in spec.attentions]
    return StateSpec(
        pages=0 in windows,
        window=max(windows, default=0),
        recurrent=not all(isinstance(layer.mixer, AttentionSpec) for layer in spec.layers),
    )


def entries_of(kind: Kind, capacity: Capacity) -> int:
    counts = {
        Kind.PAGES: capacity.blocks,
        Kind.WINDOW: capacity.window_blocks,
        Kind.RECURRENT: capacity.recurrent_slots,
    }
    return counts[kind]


def _array_bytes(arrays: Iterable[StateArray], capacity: Capacity) -> int:
    return sum(entries_of(each.kind, capacity) * math.prod(each.shape) * BITS[each.format] // 8 for each in arrays)


def state_bytes(spec: ModelSpec, capacity: Capacity, format: CacheFormat) -> int:
    """The KV cache and the recurrent state, when both are full."""
    # Layers mostly share their mixers' specs, and counting by identity is much quicker than comparing them.
    mixers = {id(layer.mixer): layer.mixer for layer in spec.layers}
    counts = Counter(id(layer.mixer) for layer in spec.layers)
    return sum(counts[key] * _array_bytes(state_arrays(mixer, format), capacity) for key, mixer in mixers.items())


def recurrent_bytes(spec: ModelSpec, slots: int) -> int:
    """The part of `state_bytes` that the recurrent layers take."""
    return state_bytes(spec, Capacity(blocks=0, recurrent_slots=slots), "fp32")
