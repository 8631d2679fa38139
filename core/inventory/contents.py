"""What a checkpoint holds, and the memory that its weights will take. No weight is read."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from llama_wizard import footprint, ggml_types
from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, Module
from llama_wizard.checkpoint.containers import read_config
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.quantization import QuantizationConfig, read_quantization
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor, stored_format
from llama_wizard.inventory.declared import declared_head, declared_main, declared_scheme
from llama_wizard.inventory.placement import claim_model
from llama_wizard.schemes import BITS, DEFAULT_INT8, CacheFormat, FloatFormat, Scheme

_CONFIG_DTYPES = {TYPES[dtype][1]: format for dtype, format in FLOAT_FORMATS.items()}


@dataclass(frozen=True)
class StoredAs:
    """All that the choice of schemes and kernels needs to know of a checkpoint, besides its spec."""

    precision: FloatFormat = "bf16"  # of the weights that are not quantized
    scheme: Scheme | None = None  # of most of the quantized ones, if there are any
    fp8_cache: bool = False  # its config asks for an FP8 KV cache
    unscaled_layer: str | None = None  # a layer without KV scales, if others have them
    is_adapted: bool = False
    is_mostly_experts: bool = False  # said only of a model that transformers runs
    ggml_types: str = ""  # those of a GGUF file's quantized matrices, the commonest first
    widened: str = ""  # those of them that take more memory than in the file

    def main_scheme(self, wanted: Scheme | None, auto: bool = False) -> Scheme:
        """`wanted` is None to keep the stored precision. With `auto`, it applies only to a plain checkpoint."""
        if self.scheme and (auto or wanted is None or wanted.format == self.scheme.format):
            return self.scheme  # rounding it again would only lose accuracy
        return wanted or Scheme(self.precision)

    def label(self, scheme: Scheme, others: CacheFormat) -> str:
        """How the weights are held, in words. `others` is the format of what transformers holds itself."""
        if self.is_mostly_experts and scheme.is_quantized:
            return f"{others} experts, other layers {scheme}"
        return self.ggml_types if self.ggml_types and scheme == self.scheme else str(scheme)


@dataclass(frozen=True)
class StoredSchemePolicy(footprint.SchemePolicy):
    """Which scheme each stored matrix is held in."""

    as_stored: bool = False  # a quantized checkpoint keeps its own schemes, and its plain matrices stay plain
    adapted: Collection[str] = ()  # the weights that an adapter changes

    def scheme_of(self, matrix: StoredMatrix | None, wanted: Scheme) -> Scheme:
        """`wanted` is what the matrix would get in a plain checkpoint."""
        if not self.as_stored:
            return wanted
        if matrix is None or not matrix.scheme.is_quantized:
            return self.unquantized
        # Rounding to 4 bits again would lose most of an adapter's small changes.
        return DEFAULT_INT8 if f"{matrix.name}.weight" in self.adapted and not matrix.scheme.is_fp8 else matrix.scheme

    def scheme_of_experts(self, matrices: list[StoredMatrix], wanted: Scheme) -> Scheme:
        """Experts are stacked in one matrix. If they differ, 8 bits hold any of them nearly exactly."""
        schemes = {self.scheme_of(matrix, wanted) for matrix in matrices}
        return schemes.pop() if len(schemes) == 1 else DEFAULT_INT8


class Inventory:
    """A checkpoint's tensors in their places. With no tensors, it goes by the config and by `stored`."""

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
        self.scheme: Scheme | None = None
        if self.model:
            self.scheme = main_stored_scheme(self.model.matrices)
        elif not tensors or any(tensor.dtype not in FLOAT_FORMATS for tensor in tensors.values()):
            self.scheme = declared_main(quantization, spec) if quantization.method else None
        self._sizes: dict[StoredSchemePolicy, footprint.WeightSizes] = {}

    @cached_property
    def stored_as(self) -> StoredAs:
        scales = {layer.name: layer.scales.key for layer in (self.model.layers if self.model else ()) if layer.scales}
        unscaled = [name for name, scale in scales.items() if not scale]
        types = self._ggml_types()
        widened = [name for name in types if ggml_types.BY_NAME[name].is_widened]
        if types and self._has_unlike_experts():
            widened.append("experts whose gate and up projections differ in type")
        return StoredAs(
            precision=self.stored,
            scheme=self.scheme,
            fp8_cache=self.quantization.fp8_cache,
            unscaled_layer=unscaled[0] if 0 < len(unscaled) < len(scales) else None,
            ggml_types=" + ".join(types),
            widened=" and ".join(widened),
        )

    def _ggml_types(self) -> list[str]:
        sizes: Counter[str] = Counter()
        for matrix in (*self.model.matrices, self.model.head) if self.model else ():
            if matrix.packing == "ggml":
                sizes[matrix.weight.dtype] += matrix.rows * matrix.columns
        return [name for name, _ in sizes.most_common()]

    def _has_unlike_experts(self) -> bool:
        products = [each for layer in (self.model.layers if self.model else ()) for each in layer.experts.values()]
        return any(len({matrix.scheme for matrix in product.each[0]}) > 1 for product in products)

    @property
    def table_bytes(self) -> int:
        """Of the embeddings, which are held as they are stored."""
        if self.model is None:
            return footprint.embedding_parameters(self.spec) * BITS[self.stored] // 8
        return sum(table.size for table in (self.model.embedding, self.model.layer_embedding) if table)

    def policy(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> StoredSchemePolicy:
        return StoredSchemePolicy(scheme, head, self.stored, scheme == self.scheme, adapted)

    def weights_bytes(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> int:
        """The matrices. The embedding table is counted apart, since little of it is ever read."""
        return self.weight_sizes(scheme, head, adapted).total

    def weight_sizes(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> footprint.WeightSizes:
        policy = self.policy(scheme, head, frozenset(adapted))
        if policy not in self._sizes:  # the planner asks again for every setting that it tries
            choose = partial(self._held_scheme, policy)
            self._sizes[policy] = footprint.weight_sizes(self.spec, self._held_head(policy), choose)
        return self._sizes[policy]

    def _held_head(self, policy: StoredSchemePolicy) -> Scheme:
        if self.model is None and policy.as_stored:
            return declared_head(self.quantization, self.spec) or policy.unquantized
        return policy.scheme_of(self.model.head if self.model else None, policy.head)

    def _held_scheme(
        self, policy: StoredSchemePolicy, part: MatrixPart | ExpertsPart, at: int, module: Module | None
    ) -> Scheme:
        wanted = policy.scheme_for(part, at, len(self.spec.layers), module)
        if not policy.as_stored:
            return wanted
        if self.model is None:
            return declared_scheme(self.quantization, self.spec, part, at, module) or policy.unquantized
        layer = self.model.outer if part.role in self.model.outer.linears else self.model.layers[at]
        if isinstance(part, ExpertsPart):
            return policy.scheme_of_experts(layer.experts[part.role].matrices, wanted)
        return policy.scheme_of(layer.linears[part.role][part.modules.index(module)], wanted)


def main_stored_scheme(matrices: list[StoredMatrix]) -> Scheme | None:
    """The scheme of most of the quantized weights, if there are any."""
    counts: Counter[Scheme] = Counter()
    for matrix in matrices:
        if matrix.scheme.is_quantized:
            counts[matrix.scheme] += matrix.rows * matrix.columns
    return counts.most_common(1)[0][0] if counts else None


def take_inventory(folder: Path, model: str, tensors: dict[str, StoredTensor]) -> Inventory:
    """Needs only the folder's small files. `model` is the name to use in errors."""
    config = read_config(folder, model)
    stored = _CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "bf16")
    return Inventory(spec_from(config, model), read_quantization(config, folder, model), tensors, stored)
