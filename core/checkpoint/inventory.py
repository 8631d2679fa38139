"""Every tensor of a checkpoint in its place in the model, and the memory that they will take. No weight is read."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from llama_wizard import memory
from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.checkpoint.claims import Claims
from llama_wizard.checkpoint.containers import read_config
from llama_wizard.checkpoint.matrices import (
    StoredMatrix,
    claim_matrix,
    is_stored,
    require_declared_groups,
    with_divided_input,
)
from llama_wizard.checkpoint.quantization import QuantizationConfig, read_quantization
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor, stored_format
from llama_wizard.schemes import DEFAULT_INT8, FloatFormat, Format, Scheme

StoredNorm = tuple[StoredTensor, StoredTensor | None]  # weight and bias

_CONFIG_DTYPES = {TYPES[dtype][1]: format for dtype, format in FLOAT_FORMATS.items()}


@dataclass(frozen=True)
class AttentionScales:
    query: StoredTensor | None = None
    key: StoredTensor | None = None
    value: StoredTensor | None = None


@dataclass(frozen=True)
class StoredLayer:
    name: str
    norms: dict[str, StoredNorm]  # by their names within the layer
    qkv: list[StoredMatrix]
    attention_output: StoredMatrix
    up: list[StoredMatrix]
    down: StoredMatrix
    scales: AttentionScales

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [*self.qkv, self.attention_output, *self.up, self.down]


@dataclass(frozen=True)
class StoredModel:
    embedding: StoredTensor
    layers: list[StoredLayer]
    final_norm: StoredNorm
    head: StoredMatrix  # its weight is the embedding, if they are tied

    @property
    def matrices(self) -> list[StoredMatrix]:
        """All but the head."""
        return [matrix for layer in self.layers for matrix in layer.matrices]


def claim_attention_scales(claims: Claims, attention: str, spec: ModelSpec) -> AttentionScales:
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


def _claim_norm(claims: Claims, name: str, size: int, has_bias: bool) -> StoredNorm:
    return claims.take(f"{name}.weight", (size,)), claims.take(f"{name}.bias", (size,)) if has_bias else None


def _claim_layer(claims: Claims, prefix: str, spec: ModelSpec, config: QuantizationConfig) -> StoredLayer:
    def matrices(modules: tuple[str, ...], rows: list[int], columns: int, has_bias: bool) -> list[StoredMatrix]:
        sizes = zip(modules, rows if len(modules) > 1 else [sum(rows)], strict=True)
        return [claim_matrix(claims, f"{prefix}.{module}", count, columns, config, has_bias) for module, count in sizes]

    names, hidden, inner = spec.names, spec.hidden_size, spec.intermediate_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    widths = dict.fromkeys((names.attention_norm, names.mlp_norm, *names.result_norms), hidden)
    widths |= dict.fromkeys(names.head_norms, spec.head_dim)
    return StoredLayer(
        prefix,
        {name: _claim_norm(claims, f"{prefix}.{name}", size, spec.norm == "layer") for name, size in widths.items()},
        matrices(names.qkv, [queries, keys, keys], hidden, spec.qkv_bias),
        matrices((names.attention_output,), [hidden], queries, spec.attention_output_bias)[0],
        matrices(names.up, [inner] * (1 + spec.gated), hidden, spec.mlp_bias),
        with_divided_input(
            claims, matrices((names.down,), [hidden], inner, spec.mlp_bias)[0], f"{prefix}.mlp.act.scales"
        ),
        claim_attention_scales(claims, f"{prefix}.{names.attention}", spec),
    )


def claim_model(tensors: dict[str, StoredTensor], spec: ModelSpec, config: QuantizationConfig) -> StoredModel:
    claims, names, table = Claims(tensors), spec.names, (spec.vocab_size, spec.hidden_size)
    root = next((root for root in names.roots if f"{root}{names.embedding}.weight" in claims), names.roots[0])
    embedding = claims.take(f"{root}{names.embedding}.weight", table)
    layers = [_claim_layer(claims, f"{root}{names.layer}.{index}", spec, config) for index in range(spec.layers)]
    final_norm = _claim_norm(claims, root + names.final_norm, spec.hidden_size, spec.norm == "layer")
    # A head in the file wins over a config that says it is tied.
    head_name = next((name for name in names.heads if is_stored(claims, name)), names.heads[0])
    if spec.tied_head and not is_stored(claims, head_name):
        claims.unclaimed[f"{head_name}.weight"] = embedding
    head = claim_matrix(claims, head_name, *table, config, spec.head_bias)
    claims.require_none_left(names.unused)
    model = StoredModel(embedding, layers, final_norm, head)
    require_declared_groups(model.matrices, config)
    return model


class Inventory:
    """With no tensors, it counts a plain checkpoint of the `stored` precision."""

    def __init__(
        self,
        spec: ModelSpec,
        quantization: QuantizationConfig,
        tensors: dict[str, StoredTensor],
        stored: FloatFormat = "bf16",
    ) -> None:
        self.spec, self.quantization, self.tensors = spec, quantization, tensors
        self.stored = stored_format(tensors) if tensors else stored
        self.model = claim_model(tensors, spec, quantization) if tensors and not spec.fallback else None
        self.scheme = main_stored_scheme(self.model.matrices) if self.model else None

    def main_scheme(self, wanted: Scheme | None, auto: bool = False) -> Scheme:
        """`wanted` is None to keep the stored precision. With `auto`, it applies only to a plain checkpoint."""
        return choose_main_scheme(self.scheme, self.stored, wanted, auto)

    def weights_bytes(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> int:
        """The matrices that every step reads. The embedding table stays mapped from the checkpoint."""
        if self.model is None:
            return self._rough_bytes(scheme) if self.tensors else memory.weights_bytes(self.spec, scheme, head)
        policy = Holding(scheme, head, scheme == self.scheme, adapted)
        matrices = [(matrix, policy.scheme_of(matrix)) for matrix in self.model.matrices]
        matrices.append((self.model.head, policy.scheme_of(self.model.head, is_head=True)))
        return sum(memory.matrix_bytes(matrix.rows, matrix.columns, held) for matrix, held in matrices)

    def _rough_bytes(self, scheme: Scheme) -> int:
        """Under transformers, which alone knows what is a linear layer. The embeddings are held in float32."""

        def size(tensor: StoredTensor) -> int:
            if self.quantization.method or len(tensor.shape) != 2:
                return tensor.size
            table = 4 * math.prod(tensor.shape) if self.spec.vocab_size in tensor.shape else 0
            return table + memory.matrix_bytes(tensor.shape[0], max(tensor.shape[1], 1), scheme)

        return sum(map(size, self.tensors.values()))


def main_stored_scheme(matrices: list[StoredMatrix]) -> Scheme | None:
    """The scheme of most of the quantized weights, if there are any."""
    counts: Counter[Scheme] = Counter()
    for matrix in matrices:
        if matrix.scheme.is_quantized:
            counts[matrix.scheme] += matrix.rows * matrix.columns
    return counts.most_common(1)[0][0] if counts else None


def choose_main_scheme(quantized: Scheme | None, stored: FloatFormat, wanted: Scheme | None, auto: bool) -> Scheme:
    if quantized and (auto or wanted is None or wanted.format == quantized.format):
        return quantized  # rounding it again would only lose accuracy
    return wanted or Scheme(stored)


@dataclass(frozen=True)
class Holding:
    """Which scheme each matrix is held in."""

    scheme: Scheme
    head: Scheme
    as_stored: bool  # a quantized checkpoint keeps its own schemes, and its plain matrices stay plain
    adapted: Collection[str] = ()  # the weights that an adapter changes

    def plain_scheme(self, stored: Format, is_head: bool) -> Scheme:
        if not self.as_stored:
            return self.head if is_head else self.scheme
        if not self.head.is_quantized:  # the device has its own 16-bit format
            return self.head
        return Scheme("bf16" if stored == "bf16" else "fp16")

    def scheme_of(self, matrix: StoredMatrix, is_head: bool = False) -> Scheme:
        if not self.as_stored or not matrix.scheme.is_quantized:
            return self.plain_scheme(matrix.scheme.format, is_head)
        # Rounding to 4 bits again would lose most of an adapter's small changes.
        return DEFAULT_INT8 if f"{matrix.name}.weight" in self.adapted and not matrix.scheme.is_fp8 else matrix.scheme


def take_inventory(folder: Path, model: str, tensors: dict[str, StoredTensor]) -> Inventory:
    """Needs only the folder's small files. `model` is the name to use in errors."""
    config = read_config(folder, model)
    stored = _CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "bf16")
    return Inventory(spec_from(config, model), read_quantization(config, folder, model), tensors, stored)
