"""A model's weights as a back end holds them, by role. Nothing here needs torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from llama_wizard import memory
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, NormPart, Part
from llama_wizard.providers.reference.model.block_table import BlockTable
from llama_wizard.schemes import Scheme

Array = Any  # a numpy array for the C kernels, and a torch tensor for every other back end


class Collective(Protocol):
    """Work on rows that is done outside a back end: by all the ranks of a split model, or by offloaded experts.

    It may overwrite the rows that it is given.
    """

    @property
    def width(self) -> int:
        """The width of the combined rows."""

    def __call__(self, x: Array, /) -> Array: ...


@dataclass(frozen=True)
class Linear:
    """A matrix and its bias."""

    scheme: Scheme
    rows: int
    columns: int
    arrays: dict[str, Array]  # as the back end packed them
    bias: Array | None
    # These two matter only where activations are held in FP8.
    input_scale: float | None = None  # calibrated, in place of a scale for each token
    input_ceiling: float | None = None  # caps the maximum from which a token's scale is found
    # In a split model, what the ranks do with the product's input, and with its result.
    before: Collective | None = None
    after: Collective | None = None


Fused = tuple[Linear, ...]  # side by side; more than one only when their rows can't share a matrix


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a layer norm if it is centred. Rows wider than its weight are normed in pieces, such as heads."""

    weight: Array
    bias: Array | None = None
    epsilon: float = 1e-6
    centred: bool = False


@dataclass
class LayerWeights:
    """The weights of a layer's parts, by role. Experts are stacked in one matrix for each product."""

    linears: dict[str, Fused] = field(default_factory=dict)
    norms: dict[str, Norm] = field(default_factory=dict)
    vectors: dict[str, Array] = field(default_factory=dict)
    # In place of the experts' matrices, if the CPU holds them. It takes each row followed by the router's scores.
    host_experts: Collective | None = None


@dataclass(frozen=True)
class Stage:
    """The range of layers that one back end runs. A model may be run as several, on different devices."""

    layers: range
    has_head: bool  # it ends with the final norm and the head, and gives logits; otherwise it gives hidden states

    @classmethod
    def whole(cls, spec: ModelSpec) -> "Stage":
        return cls(range(len(spec.layers)), has_head=True)


@dataclass(frozen=True)
class Weights:
    """The weights of a stage."""

    stage: Stage
    tables: dict[str, Array]  # embeddings, in host memory; a list of tokens indexes their rows
    layers: dict[int, LayerWeights]
    outer: LayerWeights  # the spec's `outer_parts`, and the head

    @property
    def head(self) -> Linear | None:
        return self.outer.linears["head"][0] if self.stage.has_head else None

    def linears(self) -> Iterator[Linear]:
        for layer in (*self.layers.values(), self.outer):
            for fused in layer.linears.values():
                yield from fused

    @property
    def matrix_bytes(self) -> int:
        return sum(memory.matrix_bytes(each.rows, each.columns, each.scheme) for each in self.linears())


@dataclass(frozen=True)
class Entry:
    """One part, as the loader makes it and as the weight cache stores it."""

    arrays: dict[str, Array]
    facts: dict[str, Any] = field(default_factory=dict)  # plain JSON


def entry_name(layer: int | None, role: str, piece: int = 0) -> str:
    """`layer` is None outside the layers. Only a `Fused` has several pieces."""
    return f"{'outer' if layer is None else layer}.{role}.{piece}"


def table_names(spec: ModelSpec, stage: Stage) -> list[str]:
    """A later stage gets its input from the one before, but every stage looks up its own per-layer embeddings."""
    if spec.layer_inputs_width:
        return ["embedding", "layer_embedding"]
    return ["embedding"] if stage.layers.start == 0 else []


def _linear(entry: Entry) -> Linear:
    arrays = dict(entry.arrays)
    bias = arrays.pop("bias", None)
    return Linear(**{**entry.facts, "scheme": Scheme(**entry.facts["scheme"])}, arrays=arrays, bias=bias)


def _table(entry: Entry) -> Array:
    return BlockTable(entry.arrays["table"], **entry.facts) if entry.facts else entry.arrays["table"]


def _fused(entries: Mapping[str, Entry], layer: int | None, role: str) -> Fused:
    linears: list[Linear] = []
    while entry := entries.get(entry_name(layer, role, len(linears))):
        linears.append(_linear(entry))
    return tuple(linears)


def assemble_layer(spec: ModelSpec, entries: Mapping[str, Entry], index: int | None, parts: list[Part]) -> LayerWeights:
    layer = LayerWeights()
    for part in parts:
        if isinstance(part, MatrixPart | ExpertsPart):
            layer.linears[part.role] = _fused(entries, index, part.role)
        elif isinstance(part, NormPart):
            arrays = entries[entry_name(index, part.role)].arrays
            layer.norms[part.role] = Norm(**arrays, epsilon=spec.norm_epsilon, centred=spec.norm == "layer")
    if vectors := entries.get(entry_name(index, "vectors")):
        layer.vectors = vectors.arrays
    return layer


def assemble(spec: ModelSpec, stage: Stage, entries: Mapping[str, Entry]) -> Weights:
    outer = assemble_layer(spec, entries, None, spec.outer_parts)
    if stage.has_head:
        outer.linears["head"] = _fused(entries, None, "head")
    return Weights(
        stage,
        {name: _table(entries[entry_name(None, name)]) for name in table_names(spec, stage)},
        {index: assemble_layer(spec, entries, index, spec.layer_parts[index]) for index in stage.layers},
        outer,
    )
