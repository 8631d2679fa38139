"""What a checkpoint holds, and the memory that its weights will take. No weight is read."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from llama_wizard import footprint, memory
from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, Part
from llama_wizard.checkpoint.containers import read_config
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.placement import StoredLayer, claim_model
from llama_wizard.checkpoint.quantization import QuantizationConfig, read_quantization
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor, stored_format
from llama_wizard.schemes import DEFAULT_INT8, FloatFormat, Scheme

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

    def main_scheme(self, wanted: Scheme | None, auto: bool = False) -> Scheme:
        """`wanted` is None to keep the stored precision. With `auto`, it applies only to a plain checkpoint."""
        if self.scheme and (auto or wanted is None or wanted.format == self.scheme.format):
            return self.scheme  # rounding it again would only lose accuracy
        return wanted or Scheme(self.precision)


@dataclass(frozen=True)
class Holding(footprint.Holding):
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
    """A checkpoint's tensors in their places. With no tensors, it counts a plain one of the `stored` precision."""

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

    @property
    def stored_as(self) -> StoredAs:
        scales = {layer.name: layer.scales.key for layer in (self.model.layers if self.model else ()) if layer.scales}
        unscaled = [name for name, scale in scales.items() if not scale]
        return StoredAs(
            precision=self.stored,
            scheme=self.scheme,
            fp8_cache=self.quantization.fp8_cache,
            unscaled_layer=unscaled[0] if 0 < len(unscaled) < len(scales) else None,
        )

    def holding(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> Holding:
        return Holding(scheme, head, self.stored, scheme == self.scheme, adapted)

    def weights_bytes(self, scheme: Scheme, head: Scheme, adapted: Collection[str] = ()) -> int:
        """The matrices. The embedding table is counted apart, since little of it is ever read."""
        if self.model is None:
            return self._rough_bytes(scheme) if self.tensors else footprint.weights_bytes(self.spec, scheme, head)
        holding, spec, model = self.holding(scheme, head, adapted), self.spec, self.model
        total = memory.matrix_bytes(spec.vocab_size, spec.hidden_size, holding.scheme_of(model.head, head))
        total += self._layer_bytes(holding, 0, spec.outer_parts, model.outer)
        for index, layer in enumerate(model.layers):
            total += self._layer_bytes(holding, index, spec.layer_parts[index], layer)
        return total

    def _layer_bytes(self, holding: Holding, index: int, parts: list[Part], layer: StoredLayer) -> int:
        total = 0
        for part in parts:
            if isinstance(part, MatrixPart):
                for module, matrix in zip(part.modules, layer.linears[part.role], strict=True):
                    wanted = holding.scheme_for(part, index, len(self.spec.layers), module)
                    total += memory.matrix_bytes(matrix.rows, matrix.columns, holding.scheme_of(matrix, wanted))
            elif isinstance(part, ExpertsPart):
                wanted = holding.scheme_for(part, index, len(self.spec.layers))
                scheme = holding.scheme_of_experts(layer.experts[part.role].matrices, wanted)
                total += memory.matrix_bytes(footprint.held_rows(part), part.columns, scheme)
        return total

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


def take_inventory(folder: Path, model: str, tensors: dict[str, StoredTensor]) -> Inventory:
    """Needs only the folder's small files. `model` is the name to use in errors."""
    config = read_config(folder, model)
    stored = _CONFIG_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "bf16")
    return Inventory(spec_from(config, model), read_quantization(config, folder, model), tensors, stored)
