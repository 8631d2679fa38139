"""Puts every tensor of a checkpoint in its place in the model. No weight is read."""

from dataclasses import dataclass, field, replace

from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.parts import MatrixPart, NormPart, Part, VectorPart
from llama_wizard.checkpoint.claims import Claims
from llama_wizard.checkpoint.gguf_tensors import GgufTensor
from llama_wizard.checkpoint.matrices import (
    TABLE_TYPES,
    StoredMatrix,
    claim_matrix,
    is_stored,
    require_declared_groups,
    with_divided_input,
)
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor
from llama_wizard.inventory.experts import StoredExperts, claim_experts

StoredNorm = tuple[StoredTensor, StoredTensor | None]  # weight and bias


@dataclass(frozen=True)
class AttentionScales:
    """A checkpoint's static scales for holding attention's inputs in FP8."""

    query: StoredTensor | None = None
    key: StoredTensor | None = None
    value: StoredTensor | None = None


@dataclass
class StoredLayer:
    """The tensors of a layer's parts, by role."""

    name: str
    linears: dict[str, list[StoredMatrix]] = field(default_factory=dict)
    experts: dict[str, StoredExperts] = field(default_factory=dict)
    norms: dict[str, StoredNorm] = field(default_factory=dict)
    vectors: dict[str, StoredTensor] = field(default_factory=dict)
    scales: AttentionScales | None = None  # None unless the layer has a KV cache

    @property
    def matrices(self) -> list[StoredMatrix]:
        groups = [*self.linears.values(), *(experts.matrices for experts in self.experts.values())]
        return [matrix for group in groups for matrix in group]


@dataclass(frozen=True)
class StoredModel:
    """The tensors of a whole model."""

    embedding: StoredTensor
    layer_embedding: StoredTensor | None
    layers: list[StoredLayer]
    outer: StoredLayer  # the spec's `outer_parts`
    head: StoredMatrix  # its weight is the embedding, if they are tied

    @property
    def matrices(self) -> list[StoredMatrix]:
        """All but the head."""
        return [matrix for layer in (*self.layers, self.outer) for matrix in layer.matrices]


def claim_attention_scales(claims: Claims, attention: str, spec: AttentionSpec) -> AttentionScales:
    def take(letter: str, heads: int) -> StoredTensor | None:
        spellings = (f"{letter}_scale", f"{letter}_proj.{letter}_scale", f"{letter}_proj.output_scale")
        claims.take_if_there(f"{attention}.{letter}_zero_point", dtypes=TYPES)  # FP8's is always zero
        return claims.take_scale([f"{attention}.{spelling}" for spelling in spellings], heads)

    query, key, value = take("q", spec.heads), take("k", spec.kv_heads), take("v", spec.kv_heads)
    if key is None and value is None:
        key = value = claims.take_scale([f"{attention}.kv_scale"], spec.kv_heads)
    elif key is None or value is None:
        claims.take(f"{attention}.{'v' if key else 'k'}_scale")  # which is refused as missing
    return AttentionScales(query, key, value)


def _claim_parts(
    claims: Claims, prefix: str, parts: list[Part], spec: ModelSpec, config: QuantizationConfig
) -> StoredLayer:
    layer = StoredLayer(prefix.removesuffix("."))
    norms: dict[str, StoredNorm] = {}  # by name, since GPT-J has one norm for two roles
    for part in parts:
        if isinstance(part, MatrixPart):
            layer.linears[part.role] = [
                claim_matrix(claims, prefix + module.name, module.rows, part.columns, config, part.has_bias)
                for module in part.modules
            ]
        elif isinstance(part, NormPart):
            if (name := prefix + part.tensor) not in norms:
                weight, bias_name = claims.take(name, (part.width,)), f"{name.removesuffix('weight')}bias"
                norms[name] = weight, claims.take(bias_name, (part.width,)) if spec.norm == "layer" else None
            layer.norms[part.role] = norms[name]
        elif isinstance(part, VectorPart):
            layer.vectors[part.role] = claims.take(prefix + part.tensor, part.shape)
    return layer


def _claim_layer(claims: Claims, name: str, index: int, spec: ModelSpec, config: QuantizationConfig) -> StoredLayer:
    described, parts = spec.layers[index], spec.layer_parts[index]
    if (experts := described.experts) and experts.renamed and is_stored(claims, f"{name}.{experts.renamed[0]}"):
        router, module = experts.renamed
        described = replace(described, experts=replace(experts, router=router, module=module))
        parts = described.parts(spec.hidden_size)
    layer = _claim_parts(claims, f"{name}.", parts, spec, config)
    if described.mlp:
        layer.linears["down"] = [with_divided_input(claims, layer.linears["down"][0], f"{name}.mlp.act.scales")]
    if described.experts:
        layer.experts = claim_experts(claims, name, described.experts, spec.hidden_size, config)
    if isinstance(attention := described.mixer, AttentionSpec):
        scales = claim_attention_scales(claims, f"{name}.{attention.module}", attention)
        if attention.kv_source is None:
            layer.scales = scales
        else:  # some checkpoints keep the projections that such a layer never runs
            unused = tuple(f"{name}.{attention.module}.{each}." for each in (*attention.qkv[1:], *attention.head_norms))
            claims.unclaimed = {key: tensor for key, tensor in claims.unclaimed.items() if not key.startswith(unused)}
    return layer


def claim_model(tensors: dict[str, StoredTensor], spec: ModelSpec, config: QuantizationConfig) -> StoredModel:
    claims, names, table = Claims(tensors), spec.names, (spec.vocab_size, spec.hidden_size)
    root = next((root for root in names.roots if f"{root}{names.embedding}.weight" in claims), names.roots[0])
    table_types = TABLE_TYPES if isinstance(next(iter(tensors.values())), GgufTensor) else FLOAT_FORMATS
    embedding, layer_embedding = claims.take(f"{root}{names.embedding}.weight", table, table_types), None
    if width := spec.layer_inputs_width:
        layer_embedding = claims.take(f"{root}{names.layer_embedding}.weight", (spec.vocab_size, width), table_types)
    layers = [_claim_layer(claims, f"{root}{names.layer}.{at}", at, spec, config) for at in range(len(spec.layers))]
    outer = _claim_parts(claims, root, spec.outer_parts, spec, config)
    # A head in the file wins over a config that says it is tied.
    head_name = next((name for name in names.heads if is_stored(claims, name)), names.heads[0])
    if spec.tied_head and not is_stored(claims, head_name):
        claims.unclaimed[f"{head_name}.weight"] = embedding
    head = claim_matrix(claims, head_name, *table, config, spec.head_bias)
    # Every wrapper names its other parts differently, but they all lie outside the text model. A text-only config
    # may also stand over a wrapper's weights.
    if spec.is_multimodal or "language_model" in root:
        own = (root, f"{head_name}.")
        claims.unclaimed = {name: tensor for name, tensor in claims.unclaimed.items() if name.startswith(own)}
    claims.require_none_left(names.unused)
    model = StoredModel(embedding, layer_embedding, layers, outer, head)
    require_declared_groups(model.matrices, config)
    return model
